# fairray demo                    this job beside its control without fairness, in about two minutes on two cores
# fairray train jobs/demo.yaml    this job alone
# The data is simulated: disease is commoner at the rural clinic, so a plain model takes its camera's tint for a sign.
name: demo
data:
  manifest: builtin:shortcut
  text: note
  label: disease
  subject: patient
  attributes: [clinic, sex]
  prompts: {no: a healthy scan, yes: a scan with a lesion}
model: {name: tiny, pretrained: random}
# The penalty acts twice: on the global batch while the towers train, and on the last layer after that.
fairness: {attributes: [clinic], training_lambda: 0.5, method: refit, lambda: 3, epsilon: 1, max_loss: 0.01}
train: {epochs: 2, batch_size: 128, learning_rate: 2e-3}
comparison: {seeds: 1, group_margin: 0.01}
cluster: {workers: 2, device: cpu}
