# The built-in tasks. A config's `tasks:` section adds to these, or changes their keys.
asr:
  conditions: [wav.scp]
  targets: [text]
  metrics: [wer, cer]
tts:
  conditions: [utt2spk, text]
  targets: [wav.scp]
  paced: true
  metrics: [mcd, intelligibility]
tts_prompt:
  conditions: [prompt.scp, text]
  targets: [wav.scp]
  paced: true
  metrics: [mcd, intelligibility]
st:
  conditions: [wav.scp]
  targets: [text]
  metrics: [bleu, chrf]
st_transcript:
  conditions: [wav.scp]
  targets: [src_text, text]
  metrics: [bleu, chrf]
mt:
  conditions: [src_text]
  targets: [text]
  metrics: [bleu, chrf]
mlm:
  conditions: [src_text]
  targets: [text]
  metrics: [masked_accuracy]
textlm:
  targets: [text]
  metrics: [perplexity]
  prompt_share: 0.5
audiolm:
  targets: [wav.scp]
  metrics: [perplexity]
  prompt_share: 0.5
se:
  conditions: [noisy.scp]
  targets: [wav.scp]
  metrics: [stoi, mcd]
  aligned: true
vc:
  conditions: [source.scp, utt2spk]
  targets: [wav.scp]
  metrics: [mcd, intelligibility]
dialogue:
  targets: [dialogue.jsonl]
  metrics: [perplexity]
