# fairray study jobs/fairface-finetune.yaml      docs/results.md has what to expect
name: fairface-finetune
include: [builtin:fairface, recipes/finetune.yaml]
fairness: {attributes: [race]}
