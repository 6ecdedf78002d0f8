"""WER of a Whisper under transformers' own processor and greedy `generate`, with jiwer.

It uses nothing of speechlm but the normaliser, so it checks both stage 7 and the export.
"""

import argparse
from pathlib import Path

import jiwer
import soundfile
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from speechlm.normalizers import load_normalizer

BATCH_SIZE = 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name, or exp/<tag>/model")
    parser.add_argument("data", type=Path, help="a Kaldi directory of 16 kHz English files")
    parser.add_argument("--normalizer", default="whisper_english")
    args = parser.parse_args()
    model = WhisperForConditionalGeneration.from_pretrained(args.model)
    processor, tidy = WhisperProcessor.from_pretrained(args.model), load_normalizer(args.normalizer)
    paths, references = (
        [line.split(None, 1)[1] for line in (args.data / name).read_text().splitlines()]
        for name in ("wav.scp", "text")
    )
    hypotheses = []
    for first in range(0, len(paths), BATCH_SIZE):
        clips = [soundfile.read(path)[0] for path in paths[first : first + BATCH_SIZE]]
        features = processor(clips, sampling_rate=16000, return_tensors="pt").input_features
        tokens = model.generate(features, language="en", task="transcribe")
        hypotheses += processor.batch_decode(tokens, skip_special_tokens=True)
    wer = jiwer.wer(list(map(tidy, references)), list(map(tidy, hypotheses)))
    print(f"WER {wer:.2%} on {len(paths)} utterances")


if __name__ == "__main__":
    main()
