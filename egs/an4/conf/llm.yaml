# After SLAM-ASR: a frozen encoder, a projector, and a language model with LoRA.
model:
  pretrained: HuggingFaceTB/SmolLM2-135M
  lora: {rank: 16, alpha: 32, targets: [q_proj, k_proj, v_proj, o_proj]}
  ctc_weight: 0.5
tokenizers:
  text: {lowercase: true}
  audio: {type: encoder, model: openai/whisper-base, trim: true, stack: 5}
train:
  max_epochs: 8  # With some seeds, the loss leaves its plateau only after the fourth.
  tokens_per_step: 300
  lr: 1e-3
  warmup_steps: 30
  precision: bf16
  valid_every: 100
  log_every: 25
  keep_best: 2
decode:
  text: {beam_size: 4, ctc_weight: 0.5, length_penalty: 0}
score: {normalizer: lower}
