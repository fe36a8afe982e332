# The fine-tuning recipe, which the *-finetune jobs include. docs/method.md explains it.
model: {name: google/siglip-base-patch16-224, train_image: 2}
fairness: {method: refit, lambda: 2, over_groups: mean, epsilon: 1}
train:
  epochs: 4
  batch_size: 64
  contrastive: notes
  learning_rate: 1e-4
  token_dropout: 0.84
  precision: bfloat16 # Set float32 on a CPU without it.
evaluation: {select: last}
comparison: {folds: 5, seeds: 1}
cluster: {workers: 2} # With a single GPU, set 1.
