"""What each tokenizer that speaks keeps of real speech: bit rate, Whisper's WER, STOI and speed.

OMP_NUM_THREADS=1 tools/venv/bin/python benchmarks/resynthesis.py LibriSpeech/train-clean-5 \
    LibriSpeech/test-clean
"""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path

import jiwer
import numpy as np
from pystoi import stoi

from speechlm.config import from_plain
from speechlm.config.tokenizers import TokenizerConfig
from speechlm.formats.audio import load_audio_file, to_mono_at
from speechlm.normalizers import load_normalizer
from speechlm.scoring.judge import SAMPLE_RATE, Judge
from speechlm.tokenizers.folder import read_space, train_tokenizer

TOKENIZERS = [
    {"type": "dmel"},
    {"type": "dmel", "vocoder_steps": 2000},
    {"type": "residual_mel"},
    {"type": "residual_mel", "vocoder_steps": 2000},
    {"type": "residual_mel", "streams": 8, "codebook_size": 1024},
    {"type": "residual_mel", "streams": 8, "codebook_size": 1024, "vocoder_steps": 2000},
    {"type": "codec", "model": "kyutai/mimi", "streams": 4},
    {"type": "codec", "model": "kyutai/mimi", "streams": 8},
]


def transcripts(subset):
    for table in sorted(subset.rglob("*.trans.txt")):
        for key, _, text in (line.partition(" ") for line in table.read_text().splitlines()):
            yield table.with_name(f"{key}.flac"), text


def resynthesise(settings, training, files):
    def clips(rate):
        return (load_audio_file(path, rate) for path in training)

    with tempfile.TemporaryDirectory() as folder:
        config = from_plain(TokenizerConfig, settings)
        start = time.process_time()
        tokenizer = train_tokenizer("audio_output", config, clips, Path(folder))
        training_seconds = round(time.process_time() - start)
        space, rate = read_space(Path(folder)), tokenizer.sample_rate
    real = [load_audio_file(path, rate) for path in files]
    start = time.process_time()
    tokens = tokenizer.encode_batch(real)
    encoded = time.process_time()
    sounds = [tokenizer.decode(one)[: len(clip)] for one, clip in zip(tokens, real, strict=True)]
    decoded, seconds = time.process_time(), sum(map(len, real)) / rate
    return [to_mono_at(sound, rate, SAMPLE_RATE) for sound in sounds], {
        "training_seconds": training_seconds,
        "frames_a_second": space.frame_rate,
        "kbit_a_second": space.frame_rate * space.streams * math.log2(space.codebook_size) / 1000,
        "encoding_times_real_time": round(seconds / (encoded - start), 1),
        "decoding_times_real_time": round(seconds / (decoded - encoded), 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", type=Path, help="a subset of LibriSpeech for the codebooks")
    parser.add_argument("test", type=Path)
    parser.add_argument("--every", type=int, default=3, help="use one in so many test clips")
    parser.add_argument("--judge", default="openai/whisper-base")
    arguments = parser.parse_args()
    training = [path for path, _ in transcripts(arguments.training)]
    files, texts = zip(*list(transcripts(arguments.test))[:: arguments.every], strict=True)
    judge, normalize = Judge(arguments.judge), load_normalizer("whisper_english")
    real = [load_audio_file(path, SAMPLE_RATE) for path in files]
    said = list(map(normalize, texts))

    def wer(clips):
        return round(100 * jiwer.wer(said, list(map(normalize, judge.hear(clips, "en")))), 1)

    words = sum(len(text.split()) for text in said)
    print(json.dumps({"clips": len(real), "words": words, "wer": wer(real)}), flush=True)
    for settings in TOKENIZERS:
        sounds, costs = resynthesise(settings, training, files)
        pairs = zip(real, sounds, strict=True)
        score = np.mean([stoi(a[: len(b)], b[: len(a)], SAMPLE_RATE) for a, b in pairs])
        scores = {"wer": wer(sounds), "stoi": round(float(score), 3)}
        print(json.dumps(settings | costs | scores), flush=True)


if __name__ == "__main__":
    main()
