"""A model's WER on a data directory as it is, with pauses at each end, and at a tenth of the level.

tools/venv/bin/python benchmarks/pauses.py egs/fsdd/exp/default/model egs/fsdd/data/test
"""

import argparse
import json
from pathlib import Path

import jiwer
import numpy as np
import soundfile

from speechlm import SpeechLM
from speechlm.api.answer import CutOff
from speechlm.formats.datadir.tables import read_table

# By name: the hiss's deviation, None for no pause; and the gain. Hiss is -60 or -50 dBFS.
CONDITIONS = {
    "as_it_is": (None, 1),
    "zeros": (0, 1),
    "hiss": (0.001, 1),
    "louder_hiss": (0.003, 1),
    "quiet": (None, 0.1),
    "quiet_hiss": (0.001, 0.1),
}


def changed(samples, rate, hiss, gain, generator):
    if hiss is not None:
        before, after = (
            generator.normal(0, hiss, round(generator.uniform(0.4, 2) * rate)) for _ in range(2)
        )
        samples = np.concatenate([before, samples, after])
    return np.rint(samples * gain * 32767).astype(np.int16), rate


def words_in(model, audio):
    """An answer that is cut off counts as none."""
    try:
        return model.transcribe(audio)
    except CutOff:
        return ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    model = SpeechLM.from_pretrained(arguments.model)
    texts = read_table(arguments.data / "text")
    clips = {
        key: soundfile.read(path) for key, path in read_table(arguments.data / "wav.scp").items()
    }
    rates = {}
    for name, (hiss, gain) in CONDITIONS.items():
        generator = np.random.default_rng(0)
        heard = [words_in(model, changed(*clips[key], hiss, gain, generator)) for key in texts]
        said = [text.lower() for text in texts.values()]
        rates[name] = round(100 * jiwer.wer(said, [words.lower() for words in heard]), 2)
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
