"""One stream of an hour, made of a data directory's clips: its WER, lag, memory and CPU time.

tools/venv/bin/python benchmarks/listening.py egs/an4/exp/streaming/model egs/an4/data/test

Each pass holds every clip once, and prints a line. The passes take turns: with nothing between the
clips, with digital silence, and with hiss at -60 dBFS. The model's rate must be the clips'.
"""

import argparse
import itertools
import json
import time
from pathlib import Path

import jiwer
import numpy as np
import psutil
import soundfile
import torch

from speechlm import SpeechLM
from speechlm.formats.datadir.tables import read_table

# By name, the deviation of what lies between the clips.
PAUSES = {"none": None, "silence": 0, "hiss": 0.001}
PIECE_SECONDS = 0.02
# A word that ends so long after a clip, and before the next, is made up.
MARGIN_SECONDS = 0.3


def one_pass(clips, rate, hiss):
    """The samples, and where each clip starts. Every 40th pause is 70 s, and the others up to 3."""
    generator, pieces = np.random.default_rng(0), []
    for number, clip in enumerate(clips, 1):
        seconds = 0 if hiss is None else 70 if number % 40 == 0 else generator.uniform(0, 3)
        seconds += 2 * (number == len(clips))  # So that the next pass gets none of its words.
        pieces += [clip, generator.normal(0, hiss or 0, round(seconds * rate)).astype(np.float32)]
    return np.concatenate(pieces), np.cumsum([0, *map(len, pieces)])[:-1:2] / rate


def lags(said, heard, ends, moments):
    for run in jiwer.process_words(" ".join(said), " ".join(heard)).alignments[0]:
        if run.type == "equal":
            mine = slice(run.hyp_start_idx, run.hyp_end_idx)
            yield from np.subtract(moments[mine], ends[run.ref_start_idx : run.ref_end_idx])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--times", type=Path, help="a table like utt2times, for the lag")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    texts, paths = (read_table(arguments.data / name) for name in ("text", "wav.scp"))
    clips, [rate, *_] = zip(
        *(soundfile.read(paths[k], dtype="float32") for k in texts), strict=True
    )
    said, lengths = " ".join(texts.values()).lower().split(), np.array(list(map(len, clips))) / rate
    passes = {name: one_pass(clips, rate, hiss) for name, hiss in PAUSES.items()}

    stream, offset, size = (
        SpeechLM.from_pretrained(arguments.model).listen(),
        0,
        PIECE_SECONDS * rate,
    )
    for name, (samples, starts) in itertools.cycle(passes.items()):
        words, moments, began = [], [], time.process_time()
        for first in range(0, len(samples), round(size)):
            words += stream.feed(samples[first : first + round(size)], rate)
            moments += [(first + size) / rate] * (len(words) - len(moments))
        seconds, heard = len(samples) / rate, [word.word.lower() for word in words]
        ends = np.array([word.end for word in words]) - offset
        after = ends - (starts + lengths)[np.searchsorted(starts, ends, "right") - 1]
        offset += seconds
        line = {
            "minute": round(offset / 60, 1),
            "pauses": name,
            "wer": round(100 * jiwer.wer(" ".join(said), " ".join(heard)), 2),
            "words_in_pauses": int((after > MARGIN_SECONDS).sum()),
            "cpu_per_second": round((time.process_time() - began) / seconds, 3),
            "rss_mb": round(psutil.Process().memory_info().rss / 2**20, 1),
        }
        if arguments.times:
            times = read_table(arguments.times)
            own = (np.array(times[key].split()[1::2], float) for key in texts)
            found = list(lags(said, heard, np.hstack(list(map(np.add, own, starts))), moments))
            line["lag_50_99_100"] = np.percentile(found, [50, 99, 100]).round(2).tolist()
        print(json.dumps(line), flush=True)
        if offset >= 60 * arguments.minutes:
            break


if __name__ == "__main__":
    main()
