# fairray train jobs/ham10000-finetune.yaml           docs/results.md has what to expect
# fairray submit train jobs/ham10000-finetune.yaml    the same on a cluster
# On a CPU the frozen first blocks run once, at three images a second on each core, and their output takes 5 GB.
name: ham10000-finetune
include: builtin:ham10000
model: {name: google/siglip-base-patch16-224, train_image: 2, train_text: projection}
# The Sinkhorn penalty between age groups, within each label, on the batch that the two workers gather.
fairness: {attributes: [age], method: training, lambda: 1.5, epsilon: 1, warmup_fraction: 0.3}
train:
  epochs: 2
  batch_size: 128
  learning_rate: 5e-4
  tower_learning_rate: 1e-4
  label_loss: 5
  precision: bfloat16 # Set float32 on a CPU without it.
evaluation: {select: last} # The epoch with the best AUC may come before the penalty has done its work.
cluster: {workers: 2}
