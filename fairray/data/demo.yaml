# fairray demo                    this job beside its lambda 0 control, in about two minutes on two cores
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
fairness: {attributes: [clinic], method: refit, lambda: 3, epsilon: 1, max_loss: 0.01}
train: {epochs: 2, batch_size: 128, learning_rate: 2e-3} # These towers are random, so they train before the refit.
comparison: {seeds: 1, group_margin: 0.01}
cluster: {workers: 2, device: cpu}
