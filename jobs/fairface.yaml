# fairray study jobs/fairface.yaml --control jobs/fairface-plain.yaml
# The penalty in training, on small frozen towers. Expect a smaller gap by race, and `levelled down`.
name: fairface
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
model:
  image_tower: resnet18.a1_in1k
  text_tower: sentence-transformers/all-MiniLM-L6-v2
  train_image: projection
  train_text: projection
  dropout: 0.05
fairness:
  attributes: [race]
  score: decision
  given_label: true
  lambda: 20
  epsilon: 1
  warmup_fraction: 0.5 # At full strength from the start, the penalty keeps the model from learning.
train: {epochs: 15, batch_size: 512, learning_rate: 1e-2, label_loss: 10}
evaluation: {select: last} # The epoch with the best AUC comes before the penalty has done its work.
comparison: {group_margin: 0.01}
cluster: {workers: 2, device: cpu}
