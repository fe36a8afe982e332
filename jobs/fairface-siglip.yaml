# fairray study jobs/fairface-siglip.yaml      docs/results.md has what to expect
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
model: {name: google/siglip-base-patch16-224}
fairness: {attributes: [race], method: refit, lambda: 3, epsilon: 1, max_loss: 0.01}
train: {epochs: 0} # The towers stay as they came. Training a projection first is no more accurate.
comparison: {folds: 5, group_margin: 0.01}
