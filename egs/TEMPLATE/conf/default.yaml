# A small recogniser, trained from scratch, that a laptop can finish. docs/config.md lists every key.
# With tens of hours of speech and a GPU, start from:
#   model: {hidden_size: 512, layers: 12, heads: 8}
#   train: {tokens_per_step: 32000, lr: 6e-4}
data:
  mix: [asr]
tokenizers:
  text: {type: sentencepiece, model_type: char}
  audio: {type: dmel, sample_rate: 16000, channels: 64, frame_rate: 50, stack: 2}
model: {hidden_size: 128, layers: 4, heads: 4}
augment: {time_mask: 0.1, time_warp: 0.3, channel_mask: 0.15, level_shift: 1}
train:
  max_epochs: 40
  tokens_per_step: 2000
  lr: 2e-3
  weight_decay: 0.1
  label_smoothing: 0.1
  valid_every: 100
  patience: 10
