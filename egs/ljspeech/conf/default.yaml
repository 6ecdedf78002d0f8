# Small enough for a laptop and a few clips. It shows the stages; conf/full.yaml is for the corpus.
data:
  mix: [tts]
tokenizers:
  text: {type: sentencepiece, model_type: char}
  audio_output: {type: residual_mel, sample_rate: 16000, channels: 80, frame_rate: 50, streams: 4}
model: {hidden_size: 128, layers: 4, heads: 4, max_length: 1024, stream_pattern: depth}
augment: {condition_dropout: 0.1}
train:
  max_steps: 300
  tokens_per_step: 2000
  lr: 2e-3
  warmup_steps: 50
  stream_weights: {audio_output: [1, 0.7, 0.5, 0.3]}
  valid_every: 50
decode:
  audio: {temperature: 0.7, top_k: 30, guidance: 2}
  max_utterances: 20
score:
  judge: openai/whisper-base
  normalizer: whisper_english
