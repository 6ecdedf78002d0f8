# As tts.yaml, but autoregressive over residual codes, as a model for a large corpus would be.
data:
  mix: [tts_prompt]
tasks:
  tts_prompt:
    conditions: [{file: prompt.scp, tokenizer: voice}, text]
    forced_alignment: true
tokenizers:
  text: {type: sentencepiece, model_type: word}
  # A voice needs few positions.
  voice: {type: dmel, channels: 40, frame_rate: 50, stack: 8}
  audio_output:
    type: residual_mel
    channels: 64
    stack: 2
    streams: 6
    codebook_size: 256
    normalize_loudness: true
    vocoder_steps: 2000
model: {hidden_size: 128, layers: 4, heads: 4, max_length: 320, dropout: 0.1, stream_pattern: depth}
augment:
  speeds: [0.9, 0.94, 0.97, 1, 1.03, 1.06, 1.1]
  condition_dropout: 0.1
  span_mask: 0.3  # Otherwise the model goes on with what it has just said, whatever the text.
train:
  max_steps: 3000
  tokens_per_step: 1000
  lr: 3e-3
  weight_decay: 0.1
  label_smoothing: 0
  stream_weights: {audio_output: [1, 0.8, 0.6, 0.5, 0.4, 0.3]}
  valid_every: 250
  log_every: 250
  keep_best: 3
decode:
  audio: {temperature: 0, guidance: 3.5}
score:
  judge: openai/whisper-base
  judge_language: en
  judge_spelling: true
