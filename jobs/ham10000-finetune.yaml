# fairray study jobs/ham10000-finetune.yaml           docs/results.md has what to expect
# fairray submit train jobs/ham10000-finetune.yaml    one run of it on a cluster
# On a CPU the frozen first blocks run once, at four images a second on each core, and their output takes 5 GB.
name: ham10000-finetune
include: builtin:ham10000
data: {case_mix: dx} # Add site: dataset, if your copy of the table has that column.
model: {name: google/siglip-base-patch16-224, train_image: 2}
fairness: {attributes: [age], method: refit, lambda: 0.4, epsilon: 1} # The validation rows are too few to choose it.
train:
  epochs: 3
  batch_size: 64
  contrastive: notes
  learning_rate: 1e-4
  tower_learning_rate: 2e-4
  token_dropout: 0.7
  precision: bfloat16 # Set float32 on a CPU without it.
evaluation: {select: last}
comparison: {folds: 5, seeds: 1}
cluster: {workers: 2}
