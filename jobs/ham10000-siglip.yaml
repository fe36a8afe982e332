name: ham10000-siglip
data:
  manifest: ../../shared/data/ham10000/HAM10000_metadata.csv
  images: ../../shared/data/ham10000/images.tar
  image: "{image_id}.jpg"
  text:
    by: dx
    contains:
      akiec: a dermatoscopic image of actinic keratosis
      bcc: a dermatoscopic image of basal cell carcinoma
      bkl: a dermatoscopic image of benign keratosis
      df: a dermatoscopic image of dermatofibroma
      mel: a dermatoscopic image of melanoma
      nv: a dermatoscopic image of a melanocytic nevus
      vasc: a dermatoscopic image of a vascular lesion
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
model: {name: google/siglip-base-patch16-224, train_image: projection, train_text: projection}
fairness: {attributes: [age], lambda: 1, epsilon: 0.01, score: pair}
train: {epochs: 15, batch_size: 512, learning_rate: 1e-4, label_loss: 5}
cluster: {workers: 2, device: cpu}
