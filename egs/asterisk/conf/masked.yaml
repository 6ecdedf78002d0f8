# Multilingual BERT as a conditional masked LM: the source is visible, the English partly masked.
data:
  mix: [mlm]
  train_set: train_to_en
  valid_set: valid_to_en
  test_sets: [test_to_en]
model:
  family: masked_lm
  pretrained: google-bert/bert-base-multilingual-cased
  mask_share: 0.3
train:
  max_steps: 40
  tokens_per_step: 500
  lr: 5e-5
  warmup_steps: 5
  schedule: linear
  freeze: [backbone.bert.embeddings]  # Over half the parameters, and few rows of them are used.
  valid_every: 20
  log_every: 10
  best_metric: accuracy
  keep_best: 1
