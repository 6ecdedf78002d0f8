# SLAM-ASR (arXiv 2402.08846), as in SLAM-LLM's recipe: only the projector between two frozen models
# trains. For 2 GPUs of 80 GB. NOT TRAINED TO THE END; README.md lists what differs.
data: {test_sets: [test_clean, test_other]}
model:
  pretrained: lmsys/vicuna-7b-v1.5
  projector_size: 2048
tokenizers:
  text:
    lowercase: true
    # The speech comes first, before even the LM's first token.
    chat_template: >-
      {% for message in messages %}{{ message.content }}{% if message.role == 'user' %}{{
      bos_token }}{{ ' USER: Transcribe speech to text. \n ASSISTANT:' }}{% else %}{{
      eos_token }}{% endif %}{% endfor %}
  audio:
    type: encoder
    model: microsoft/wavlm-large
    stack: 5
    trim_silence: false
    normalize_loudness: false
train:
  max_steps: 100000
  tokens_per_step: 1450  # 8 utterances, on average
  lr: 1e-4
  new_lr: 1e-4
  warmup_steps: 1000
  schedule: linear
  final_lr_ratio: 0
  betas: [0.9, 0.999]
  weight_decay: 0
  clip_norm: 0
  freeze: [backbone]
  zero_stage: 2
  valid_every: 1000
  save_every: 1000
  keep_best: 1
decode:
  text: {beam_size: 4, length_penalty: 1, max_frames: 200}
score: {normalizer: lower}
