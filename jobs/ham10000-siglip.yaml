# fairray study jobs/ham10000-siglip.yaml      docs/results.md has what to expect
# On a CPU the first run encodes the images, at about two a second on each core; later runs take minutes.
name: ham10000-siglip
data:
  manifest: ../../shared/data/ham10000/HAM10000_metadata.csv
  images: ../../shared/data/ham10000/images.tar
  image: "{image_id}.jpg"
  text:
    by: dx
    contains:
      akiec: "a dermatoscopic image of actinic keratosis ({dx})"
      bcc: "a dermatoscopic image of basal cell carcinoma ({dx})"
      bkl: "a dermatoscopic image of benign keratosis ({dx})"
      df: "a dermatoscopic image of dermatofibroma ({dx})"
      mel: "a dermatoscopic image of melanoma ({dx})"
      nv: "a dermatoscopic image of a melanocytic nevus ({dx})"
      vasc: "a dermatoscopic image of a vascular lesion ({dx})"
  label:
    column: dx
    map: {benign: [nv, bkl, df, vasc], malignant: [mel, bcc, akiec]}
  subject: lesion_id # There is no patient id, so the test split has unseen lesions.
  attributes:
    age: {column: age, bins: [50, 60, 70]}
    sex: sex
  prompts:
    benign:
      - a dermatoscopic image of a melanocytic nevus
      - a dermatoscopic image of benign keratosis
    malignant:
      - a dermatoscopic image of melanoma
      - a dermatoscopic image of basal cell carcinoma
      - a dermatoscopic image of actinic keratosis
model: {name: google/siglip-base-patch16-224}
fairness: {attributes: [age], method: refit, lambda: 3, epsilon: 1, max_loss: 0.01}
train: {epochs: 0} # The towers stay as they came. Training a projection first is no more accurate.
comparison: {folds: 5, group_margin: 0.01}
