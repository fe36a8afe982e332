# fairray train jobs/fairface-plain.yaml      expect a test AUC near 0.78
# Plain fine-tuning: the control of jobs/fairface.yaml.
name: fairface-plain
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
  dropout: 0.2
fairness: {attributes: [race], lambda: 0}
train: {epochs: 15, batch_size: 512, learning_rate: 2e-3}
comparison: {group_margin: 0.01}
cluster: {workers: 2, device: cpu}
