# After SLAM-ASR (arXiv 2402.08846): only the projector between two frozen models trains.
# For 4 GPUs of 80 GB. NOT TRAINED TO THE END: see README.md.
data: {test_sets: [test_clean, test_other]}
model:
  pretrained: lmsys/vicuna-7b-v1.5
  projector_size: 2048
tokenizers:
  text: {lowercase: true}
  audio: {type: encoder, model: microsoft/wavlm-large, stack: 5}
train:
  max_steps: 100000
  tokens_per_step: 2600
  lr: 1e-4
  warmup_steps: 1000
  schedule: constant
  weight_decay: 0
  freeze: [backbone]
  zero_stage: 2
  valid_every: 1000
  save_every: 1000
  patience: 10
  keep_best: 1
decode:
  text: {beam_size: 4}
score: {normalizer: lower}
