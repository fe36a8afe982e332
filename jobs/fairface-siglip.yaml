# fairray train jobs/fairface-siglip.yaml      expect a test AUC near 0.913
# On a CPU the first run encodes the images, at about two a second on each core; later runs take minutes.
name: fairface-siglip
data:
  manifest: ../../shared/data/fairface/fairface_label_train.csv
  images: ../../shared/data/fairface/images.tar
  image: file
  text: "a photo of a {gender} person aged {age}"
  label:
    column: age
    map:
      under 30: [0-2, 3-9, 10-19, 20-29]
      30 or older: [30-39, 40-49, 50-59, 60-69, more than 70]
  attributes: [race, gender]
  prompts:
    under 30: a photo of a young person
    30 or older: a photo of an older person
model: # Both towers are frozen. Only the text projection trains, which is enough to move each class anywhere.
  name: google/siglip-base-patch16-224
  train_image: none
  train_text: projection
fairness: {attributes: [race], lambda: 1, epsilon: 0.01, score: pair}
train: {epochs: 10, batch_size: 512, learning_rate: 3e-4, label_loss: 20}
comparison: {group_margin: 0.01}
cluster: {workers: 2, device: cpu}
