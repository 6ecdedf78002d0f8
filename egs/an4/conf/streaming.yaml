# From scratch, and live: each word is written a third of a second after its end.
tasks:
  asr:
    streaming: {delay_seconds: 0.32, timing_model: openai/whisper-tiny}
tokenizers:
  text: {type: sentencepiece, model_type: word}
  audio: {type: log_mel, causal: true, channels: 40, frame_rate: 100, window_seconds: 0.025, stack: 4}
model:
  hidden_size: 128
  layers: 2
  heads: 4
  convolution_blocks: 6
  attention_window: 32
  dropout: 0.1
augment:
  speeds: [0.85, 0.92, 1, 1.08, 1.15]
  time_mask: 0.1
  time_mask_frames: 1
  time_warp: 0.4
  channel_mask: 0.25
  channel_shift: 1
  gain_db: 12
  hiss: 0.3
train:
  max_steps: 7000
  tokens_per_step: 1200
  lr: 3e-3
  warmup_steps: 200
  weight_decay: 0.1
  label_smoothing: 0.1
  best_metric: asr/valid/wer
  valid_every: 250
  log_every: 250
  keep_best: 8
