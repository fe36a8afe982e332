# fairray study jobs/odir-finetune.yaml      docs/results.md has what to expect
name: odir-finetune
include: [builtin:odir5k, recipes/finetune.yaml]
fairness: {attributes: [age]}
