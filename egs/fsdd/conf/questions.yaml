# Answers questions about a clip: whisper-tiny's frozen encoder, a projector, and a chat LM with LoRA.
data:
  mix: [dialogue]
  train_set: questions_train
  valid_set: questions_valid
  test_sets: [questions_test]
tasks:
  dialogue: {metrics: [choice_accuracy, exact_match]}
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 16, targets: [q_proj, k_proj, v_proj, o_proj]}
  projector_size: 256
  max_length: 512
tokenizers:
  audio:
    type: encoder
    model: openai/whisper-tiny
    trim: true
    stack: 32  # 0.64 s, so that most clips take one position.
    trim_silence: false
    normalize_loudness: false
train:
  max_epochs: 1
  tokens_per_step: 400
  lr: 1e-3
  new_lr: 3e-4
  warmup_steps: 20
  schedule: linear
  valid_every: 200
  log_every: 25
  keep_best: 1
