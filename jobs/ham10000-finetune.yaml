# fairray study jobs/ham10000-finetune.yaml           docs/results.md has what to expect
# fairray submit study jobs/ham10000-finetune.yaml    the same on a cluster
# On a CPU the frozen first blocks run once, at four images a second on each core, and their output takes 5 GB.
name: ham10000-finetune
include: [builtin:ham10000, recipes/finetune.yaml]
data: {case_mix: dx} # Add site: dataset, if your copy of the table has that column.
fairness: {attributes: [age]}
