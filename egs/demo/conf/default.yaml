# One small model that recognises digit strings, and speaks them.
data:
  mix:
    - {task: asr, loss_weight: 10}  # A transcript has far fewer tokens than speech has.
    - {task: tts, weight: 0.6}
tasks:
  tts: {forced_alignment: true}
tokenizers:
  text: {type: sentencepiece, model_type: word}
  audio: {type: dmel, sample_rate: 8000, channels: 32, frame_rate: 50, stack: 3}
  audio_output: {type: residual_mel, channels: 64, stack: 2, streams: 4}
model: {hidden_size: 96, layers: 4, heads: 4, max_length: 256, stream_pattern: depth}
augment: {time_mask: 0.05, time_warp: 0.3, channel_mask: 0.1, level_shift: 1, condition_dropout: 0.1}
train:
  max_steps: 2000
  tokens_per_step: 1000
  lr: 3e-3
  valid_every: 250
  log_every: 125
  keep_best: 2
decode:
  audio: {temperature: 0.3, top_k: 20, guidance: 2, tries: 4}
  max_utterances: 60
