# fairray tune jobs/odir-search.yaml      its 12 trials, their folds and ten reruns: docs/results.md
name: odir-search
include: builtin:odir5k
model:
  image_tower: resnet18.a1_in1k
  text_tower: sentence-transformers/all-MiniLM-L6-v2
  train_image: projection
  train_text: projection
  dropout: 0.05
fairness: {attributes: [age], score: decision, given_label: true, epsilon: 0.01, warmup_fraction: 0.7}
train: {epochs: 30, batch_size: 1024, learning_rate: 2e-3, label_loss: 5}
evaluation: {select: last}
search: {trials: 12} # With no `space`, lambda and epsilon are searched over their default ranges.
comparison: {group_margin: 0.01}
cluster: {workers: 1, device: cpu} # One worker a trial, and as many trials at once as there are cores.
