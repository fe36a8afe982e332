# fairray train jobs/ham10000-siglip.yaml      expect a test AUC near 0.878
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
model: # Both towers are frozen. Only the text projection trains, which is enough to move each class anywhere.
  name: google/siglip-base-patch16-224
  train_image: none
  train_text: projection
fairness: {attributes: [age], lambda: 1, epsilon: 0.01, score: pair}
train: {epochs: 20, batch_size: 512, learning_rate: 1e-3, label_loss: 20}
comparison: {group_margin: 0.01}
cluster: {workers: 2, device: cpu}
