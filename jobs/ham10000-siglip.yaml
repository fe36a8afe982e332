# fairray study jobs/ham10000-siglip.yaml      docs/results.md has what to expect
# On a CPU the first run encodes the images, at about three a second on each core; later runs take minutes.
name: ham10000-siglip
include: builtin:ham10000
data: {case_mix: dx} # Add site: dataset, if your copy of the table has that column.
model: {name: google/siglip-base-patch16-224}
fairness: {attributes: [age], method: refit, lambda: 3, epsilon: 1, max_loss: 0.01}
train: {epochs: 0} # The towers stay as they came.
comparison: {folds: 5}
