# whisper-tiny, taught a language that it lacks: Twi, whose token starts as a copy of Yoruba's.
model:
  family: whisper
  pretrained: openai/whisper-tiny
  whisper:
    new_languages: {tw: yo}
    language: tw
train:
  max_epochs: 6
  tokens_per_step: 1200
  lr: 3e-5
  valid_every: 5
  keep_best: 1
score:
  normalizer: basic
