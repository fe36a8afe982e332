# fairray demo                    this job beside its lambda 0 control, in under two minutes on two cores
# fairray train jobs/demo.yaml    this job alone
# The data is simulated: the rural clinic's notes miss most cases, so plain training learns to miss them too.
name: demo
data:
  manifest: builtin:demo
  text: note
  label: disease
  subject: patient
  attributes: [clinic, sex]
  prompts: {no: a healthy scan, yes: a scan with a lesion}
model: {name: tiny, pretrained: random}
fairness:
  {attributes: [clinic], lambda: 0.3, warmup_fraction: 0.5, epsilon: 0.05, score: decision, given_label: true}
train: {epochs: 4, batch_size: 128, learning_rate: 2e-3}
evaluation: {select: last}
comparison: {seeds: 1}
cluster: {workers: 2, device: cpu}
