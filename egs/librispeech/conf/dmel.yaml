# After dMel (arXiv 2407.15835): a decoder of about 260M parameters, from scratch, on 960 hours.
# For 8 GPUs. NOT TRAINED TO THE END: see README.md.
data: {test_sets: [test_clean, test_other]}
tokenizers:
  text: {type: sentencepiece, model_type: char}
  audio: {type: dmel, channels: 80, levels: 16, frame_rate: 40, window_seconds: 0.05}
model: {hidden_size: 768, layers: 36, heads: 4, feed_forward_size: 2048, dropout: 0.1}
augment: {time_mask: 0.2, time_mask_frames: 10, channel_mask: 0.35}
train:
  max_steps: 80000
  tokens_per_step: 256000
  lr: 1e-3
  warmup_steps: 4000
  clip_norm: 0.1
  zero_stage: 1
  valid_every: 2000
  save_every: 2000
  keep_best: 5
