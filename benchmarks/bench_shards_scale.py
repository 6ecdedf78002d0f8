"""Stages 1, 2 and 4 from shards, at two sizes. The sets are synthetic: clips of 0.1 s of noise.

"ours" is the time of the kind that grows most, at the larger size; "peer" ten times its smaller's.
"""

import io

import harness
import numpy as np
import soundfile
from bench_shards import corpus_folder, run_stage

SMALL, LARGE, PER_SHARD = 10_000, 100_000, 2000
KINDS = "tar", "parquet", "arrow"


def noise():
    for samples in np.random.default_rng(0).uniform(-0.5, 0.5, (1000, 1600)):
        soundfile.write(file := io.BytesIO(), samples, 16000, format="FLAC")
        yield file.getvalue()


def measure():
    scale, seconds = {}, {}
    for kind in KINDS:
        for size in SMALL, LARGE:
            workdir = corpus_folder(kind, list(noise()), size, PER_SHARD)
            runs = {f"stage {n}": harness.in_new_process(run_stage, workdir, n) for n in (1, 2, 4)}
            scale[f"{kind}, {size}"] = runs
            seconds[kind, size] = sum(run["seconds"] for run in runs.values())
    worst = max(KINDS, key=lambda kind: seconds[kind, LARGE] / seconds[kind, SMALL])
    ours, linear = seconds[worst, LARGE], seconds[worst, SMALL] * LARGE / SMALL
    return {"ours": ours, "peer": linear, "ratio": linear / ours, "scale": scale}
