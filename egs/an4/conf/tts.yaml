# Says spelt letters, numbers and commands in the voice of a short clip, from 38 minutes of speech.
data:
  mix: [tts_prompt]
tasks:
  tts_prompt:
    conditions: [{file: prompt.scp, tokenizer: voice}, text]
    forced_alignment: true
    autoregressive: false
    copy_voice: true
tokenizers:
  text: {type: sentencepiece, model_type: word}
  # A voice needs few positions.
  voice: {type: dmel, channels: 64, levels: 24, normalize_loudness: true, stack: 8}
  audio_output: {type: dmel, channels: 64, levels: 24, normalize_loudness: true, vocoder_steps: 2000}
model: {hidden_size: 128, layers: 4, heads: 4, max_length: 512, stream_pattern: parallel}
# More voices than the corpus has, which the model would else know by heart.
augment: {equalize: 0.035, speeds: [0.9, 1, 1.1], condition_dropout: 0.1}
train:
  max_steps: 4000
  tokens_per_step: 1500
  lr: 2e-3
  weight_decay: 0.03
  label_smoothing: 0
  # The speech goes on getting clearer after the validation loss has turned, so take the last step.
  valid_every: 4000
  log_every: 250
  keep_best: 1
decode:
  audio: {temperature: 0}  # Guidance would bring the voice out, at the cost of the words.
score:
  judge: openai/whisper-base
  judge_language: en
  judge_spelling: true
