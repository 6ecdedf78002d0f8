# One model recognises, speaks (by name or from a voice prompt), continues, denoises and converts.
base: default.yaml
data:
  mix:
    - {task: asr, weight: 2.5}
    - {task: tts, weight: 1}
    - {task: tts_prompt, weight: 0.5}
    - {task: audiolm, weight: 0.3}
    - {task: se, weight: 0.6, augment: false}  # A time warp would put input and output out of step.
    - {task: vc, weight: 0.7}
tasks:
  tts: {forced_alignment: true, autoregressive: false}
  tts_prompt:
    conditions: [{file: prompt.scp, tokenizer: fine}, text]
    forced_alignment: true
    autoregressive: false
    copy_voice: true
  # Two takes share nothing but the word, so the model writes that down before it speaks.
  vc: {targets: [text, wav.scp], paced: true, forced_alignment: true, autoregressive: false}
  se:
    conditions: [{file: noisy.scp, tokenizer: fine}]
    autoregressive: false
  # Nothing but its own frames tells it what comes next, so it stays autoregressive, over a few codes.
  audiolm:
    targets: [{file: wav.scp, tokenizer: codes}]
tokenizers:
  fine: {type: dmel, sample_rate: 8000, channels: 40, frame_rate: 50, levels: 32, normalize_loudness: true}
  audio_output:
    type: dmel
    sample_rate: 8000
    channels: 40
    frame_rate: 50
    levels: 32
    normalize_loudness: true
    vocoder_steps: 2000
  codes: {type: residual_mel, sample_rate: 8000, channels: 40, frame_rate: 50, streams: 6, normalize_loudness: true}
model: {stream_pattern: depth}
augment:
  speeds: [0.97, 1, 1.03]
  condition_dropout: 0.1
train:
  max_steps: 4000
  tokens_per_step: 1500
  lr: 2e-3
  label_smoothing: 0
  stream_weights:
    text: [30]  # A word is two tokens; its speech is about a thousand.
    codes: [3, 2.1, 1.5, 1.2, 0.9, 0.6]
  valid_every: 500
  log_every: 250
  keep_best: 3
decode:
  audio: {guidance: 2}
  tasks:
    tts_prompt: {guidance: 1.3}
    vc: {guidance: 1.5}
    se: {guidance: 1}
    audiolm: {temperature: 0.5, top_k: 20}
score:
  judge: openai/whisper-base
  judge_choices: [zero, one, two, three, four, five, six, seven, eight, nine]
  judge_utterances: 60
