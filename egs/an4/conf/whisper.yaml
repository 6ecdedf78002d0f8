# whisper-tiny, fine-tuned whole. Its encoder sees each clip at its own length.
model:
  family: whisper
  pretrained: openai/whisper-tiny
  whisper: {language: en, trim: true}
tokenizers:
  text: {lowercase: true}
augment: {time_mask: 0.05, channel_mask: 0.1}
train:
  max_epochs: 4
  tokens_per_step: 1200
  lr: 1e-4
  warmup_steps: 30
  schedule: linear
  valid_every: 50
  log_every: 50
  keep_best: 2
score: {normalizer: lower}
