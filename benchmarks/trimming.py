"""How many spoken letters `trim_silence` cuts from clips that have been spoilt in several ways.

tools/venv/bin/python benchmarks/trimming.py LibriSpeech/test-clean

wav2vec 2.0 tells the moment of each letter in the clean clip, which must be at 16 kHz.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

import numpy as np
import soundfile
import torch
from transformers import Wav2Vec2ForCTC

from speechlm.formats.audio.pauses import unpaused

RATE, HOP, WINDOW = 16_000, 320, 400
FIRST_LETTER = 5  # The ids before it are marks and the space.


@torch.inference_mode()
def letters_in(model, clip):
    """The sample at which each is heard."""
    ids = model(torch.from_numpy((clip - clip.mean()) / clip.std())[None]).logits[0].argmax(-1)
    is_new = np.diff(ids.numpy(), prepend=0) != 0
    return np.flatnonzero(is_new & (ids.numpy() >= FIRST_LETTER)) * HOP + WINDOW // 2


def spoilt(clip, other, generator):
    """Each begins with the clip. Both clips peak at full scale."""
    faint, beside = clip * 10 ** (-25 / 20), clip.std() * 10 ** (-5 / 20)
    fading = np.exp(-np.linspace(0, 3, round(0.15 * RATE)))
    return {
        "as_it_is": clip,
        "bang": np.append(faint, generator.normal(size=len(fading)).clip(-1, 1) * fading),
        "nearer_voice": np.append(faint, other),
        "hum": clip + beside * 2**0.5 * np.sin(2 * np.pi * 50 / RATE * np.arange(len(clip))),
        "white_noise": clip + generator.normal(0, beside, len(clip)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args().folder.rglob("*.flac"))
    model = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval()
    clips = [soundfile.read(path, dtype="float32")[0] for path in paths]
    clips = [clip / np.abs(clip).max() for clip in clips]
    generator, cut, total = np.random.default_rng(0), Counter(), 0
    for clip, other in zip(clips, reversed(clips), strict=True):
        total += len(letters := letters_in(model, clip))
        for name, samples in spoilt(clip, other, generator).items():
            cut[name] += int((~unpaused(samples.astype(np.float32), RATE)[letters]).sum())
    shares = {name: round(100 * count / total, 2) for name, count in cut.items()}
    print(json.dumps({"clips": len(clips), "letters": total, "percent_cut": shares}))


if __name__ == "__main__":
    main()
