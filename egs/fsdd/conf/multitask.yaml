# One model recognises, speaks (by name or from a voice prompt), continues, denoises and converts.
base: default.yaml
data:
  mix:
    - {task: asr, weight: 2.5}
    - {task: tts, weight: 1.3}
    - {task: tts_prompt, weight: 0.4}
    - {task: audiolm, weight: 0.2}
    - {task: se, weight: 1.4, augment: false}  # A time warp would put input and output out of step.
    - {task: vc, weight: 0.7}
tasks:
  tts: {paced: false}  # In one word there is no place to lose.
  tts_prompt: {paced: false}
  se:
    conditions: [{file: noisy.scp, tokenizer: fine}]
  # Two takes share nothing but the word, so the model writes that down before it speaks.
  vc: {targets: [text, wav.scp]}
tokenizers:
  fine: {type: dmel, sample_rate: 8000, channels: 40, frame_rate: 50, levels: 32, normalize_loudness: true}
  audio_output:
    type: residual_mel
    sample_rate: 8000
    channels: 40
    frame_rate: 50
    streams: 6
    codebook_size: 256
    normalize_loudness: true
    vocoder_steps: 2000
model: {stream_pattern: depth}
augment:
  # Without these copies the model learns 18 minutes of speech by heart.
  speeds: [0.92, 0.94, 0.96, 0.98, 1, 1.02, 1.04, 1.06, 1.08]
  condition_dropout: 0.1
train:
  max_steps: 6000
  tokens_per_step: 1500
  lr: 3e-3
  label_smoothing: 0
  stream_weights:
    text: [10]  # A word is two tokens; its speech is over a hundred.
    audio_output: [1, 0.7, 0.5, 0.4, 0.3, 0.2]
  valid_every: 500
  log_every: 250
  keep_best: 3
decode:
  audio: {temperature: 0.5, top_k: 20, guidance: 4.5}
  tasks:
    se: {temperature: 0, guidance: 2.5}
    vc: {temperature: 0.8, top_k: 20, guidance: 2.5}
score:
  judge: openai/whisper-base
  judge_choices: [zero, one, two, three, four, five, six, seven, eight, nine]
  judge_utterances: 60
