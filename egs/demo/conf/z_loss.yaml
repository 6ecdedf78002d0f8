# The demo with a family and a metric from outside the package; see docs/plugins.md.
base: default.yaml
plugins: [plugins/z_loss.py]
model: {family: z_loss, z_loss_weight: 1e-3}
tasks:
  asr: {metrics: [wer, length_error]}
