# whisper-tiny as it is published. It needs no training set.
data: {valid_set: null, test_sets: [test_clean]}
model:
  family: whisper
  pretrained: openai/whisper-tiny
  whisper: {language: en}
train: {max_steps: 0}
score: {normalizer: whisper_english}
