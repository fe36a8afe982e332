# fairray study jobs/odir-findings.yaml
# ODIR's own eight labels. They are the patient's, so an image may show a finding's healthy other eye.
name: odir-findings
include: builtin:odir5k-findings
model: {name: google/siglip-base-patch16-224}
fairness: {attributes: [age], method: refit, lambda: 3, epsilon: 1, max_loss: 0.01}
train: {epochs: 0}
# The false positives of "normal" are underdiagnosis. The other findings must come to no harm.
comparison: {findings: normal, folds: 5, seeds: 3, group_margin: 0.01}
