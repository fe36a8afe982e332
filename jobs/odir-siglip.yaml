# fairray train jobs/odir-siglip.yaml      expect a test AUC near 0.745
# On a CPU the first run encodes the images, at about two a second on each core; later runs take minutes.
name: odir-siglip
data:
  manifest: ../../shared/data/odir5k/manifest.csv
  images: ../../shared/data/odir5k/images.tar
  text: note
  label: abnormal
  subject: patient
  attributes:
    age: {column: age, bins: [50, 60, 70]}
    sex: sex
  prompts:
    no: normal fundus
    yes: # The notes name diagnoses and never say "abnormal", so the prompts do the same.
      - moderate non proliferative retinopathy
      - mild nonproliferative retinopathy
      - cataract
      - glaucoma
      - dry age-related macular degeneration
      - pathological myopia
      - hypertensive retinopathy
      - macular epiretinal membrane
      - drusen
model: # Both towers are frozen. Only the text projection trains, which is enough to move each class anywhere.
  name: google/siglip-base-patch16-224
  train_image: none
  train_text: projection
fairness: {attributes: [age], lambda: 1, epsilon: 0.01, score: pair}
train: {epochs: 20, batch_size: 512, learning_rate: 1e-3, label_loss: 20}
comparison: {group_margin: 0.01}
cluster: {workers: 2, device: cpu}
