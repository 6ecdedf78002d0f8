# RichASR Base of dMel (arXiv 2407.15835): a decoder of about 260M parameters, from scratch, on
# 960 hours. For 8 GPUs. NOT TRAINED TO THE END; README.md lists what differs from the paper.
data: {test_sets: [test_clean, test_other]}
tokenizers:
  text: {type: sentencepiece, model_type: char}
  audio:
    type: dmel
    channels: 80
    levels: 16
    frame_rate: 40
    window_seconds: 0.05
    trim_silence: false
    normalize_loudness: false
model: {hidden_size: 768, layers: 36, heads: 4, feed_forward_size: 2048, dropout: 0.1}
augment:
  channel_masks: 2
  channel_mask: 0.375  # 30 channels
  time_masks: 10
  time_mask_frames: 50
  time_mask: 0.1
  mask_with_mean: true
  span_mask: 0.5
  span_mask_tokens: 3
  span_mask_probability: 0.8
train:
  max_steps: 80000
  tokens_per_step: 275000  # 1.4 hours of speech, with its letters
  lr: 1e-3
  warmup_steps: 4000
  schedule: cosine
  final_lr_ratio: 0
  betas: [0.9, 0.999]
  weight_decay: 0
  clip_norm: 0.1
  zero_stage: 1
  valid_every: 2000
  save_every: 2000
  keep_best: 1
