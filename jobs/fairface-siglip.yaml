# fairray study jobs/fairface-siglip.yaml      docs/results.md has what to expect
# On a CPU the first run encodes the images, at about three a second on each core; later runs take minutes.
name: fairface-siglip
include: builtin:fairface
model: {name: google/siglip-base-patch16-224}
fairness: {attributes: [race], method: refit, lambda: 3, epsilon: 1, max_loss: 0.01}
train: {epochs: 0} # The towers stay as they came.
comparison: {folds: 5}
