# For the whole corpus, on GPUs. A starting point: it has never been trained to the end.
base: default.yaml
tokenizers:
  audio_output: {sample_rate: 22050, streams: 8, codebook_size: 1024}
model: {hidden_size: 768, layers: 12, heads: 12, dropout: 0.1}
train:
  max_steps: 50000
  tokens_per_step: 32000
  lr: 5e-4
  warmup_steps: 2000
  weight_decay: 0.1
  stream_weights: {audio_output: [1, 0.8, 0.6, 0.5, 0.4, 0.3, 0.3, 0.3]}
  zero_stage: 1
  valid_every: 1000
  save_every: 1000
decode:
  max_utterances: null
