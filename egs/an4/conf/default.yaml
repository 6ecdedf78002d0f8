# From scratch, on 38 minutes of speech. Convolutions learn from so little better than attention.
tokenizers:
  text: {type: sentencepiece, model_type: word}
  audio: {type: log_mel, channels: 40, frame_rate: 100, window_seconds: 0.025, stack: 4}
model:
  hidden_size: 128
  layers: 2
  heads: 4
  convolution_blocks: 6
  dropout: 0.15
  bidirectional_conditions: true
  ctc_weight: 0.85
augment:
  speeds: [0.85, 0.92, 1, 1.08, 1.15]
  time_mask: 0.1
  time_mask_frames: 1
  time_warp: 0.4
  channel_mask: 0.25
  channel_shift: 1
train:
  max_steps: 5000
  tokens_per_step: 1000
  lr: 2e-3
  warmup_steps: 200
  weight_decay: 0.1
  label_smoothing: 0.1
  valid_every: 250
  log_every: 250
  keep_best: 8
decode:
  text: {beam_size: 8, ctc_weight: 0.85, length_penalty: 0}
