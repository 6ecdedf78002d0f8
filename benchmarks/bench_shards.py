"""Stage 4 from shards, beside the same FLAC files lying loose; and stages 1, 2 and 4 at two sizes.

"ours" is the slowest kind of shard. The sets of two sizes are synthetic: clips of 0.1 s of noise.
"""

import io
import shutil
import tarfile
from functools import partial
from pathlib import Path

import harness
import memory
import numpy as np
import soundfile

from speechlm.formats.prepare import prepare
from speechlm.formats.spool import batched
from speechlm.stages.common import pipeline
from speechlm.tokenizers.token_store import TokenStore

CLIPS, PER_SHARD = 1000, 250
SMALL, LARGE, PER_SYNTHETIC_SHARD = 10_000, 100_000, 2000
KINDS = "tar", "tar.gz", "parquet"
CONFIG = """
tasks: {audiolm: {targets: [{file: wav.scp, tokenizer: audio}]}}
data: {mix: [audiolm], valid_set: train, test_sets: []}
"""


def write_corpus(kind, contents, count, per_shard, workdir):
    """The ids are in no order, as in real shards."""
    (folder := workdir / "corpus").mkdir()
    keys = (number * 2_654_435_761 % count for number in range(count))
    clips = ((f"u{key:07}", contents[key % len(contents)]) for key in keys)
    for number, batch in enumerate(batched(clips, per_shard)):
        path = folder / f"part-{number:05}.{kind}"
        if kind == "parquet":
            import pyarrow.parquet

            audio = [{"bytes": content, "path": f"{key}.flac"} for key, content in batch]
            table = pyarrow.table({"audio": audio, "text": ["some words"] * len(batch)})
            # As Hugging Face writes audio. A dictionary would store the repeated files once.
            pyarrow.parquet.write_table(table, path, row_group_size=100, use_dictionary=False)
            continue
        files = {
            key + suffix: content
            for key, audio in batch
            for suffix, content in [(".flac", audio), (".txt", b"some words")]
        }
        if kind == "loose":
            for name, content in files.items():
                (folder / name).write_bytes(content)
            continue
        with tarfile.open(path, "w:gz" if kind == "tar.gz" else "w") as tar:
            for name, content in files.items():
                (member := tarfile.TarInfo(name)).size = len(content)
                tar.addfile(member, io.BytesIO(content))
    (workdir / "config.yaml").write_text(CONFIG)


def run_stage(workdir, number):
    workdir = Path(workdir)
    made = {1: "data", 2: "dump", 4: "dump/tokens"}
    shutil.rmtree(workdir / made[number], ignore_errors=True)
    if number == 4:
        harness.run_stages(workdir, 3, 3)
    growth, watch = memory.ResidentGrowth(), harness.Stopwatch()
    if number == 1:
        prepare(workdir / "corpus", workdir / "data" / "train")
    else:
        pipeline.execute(harness.open_run(workdir), number)
    return watch.read() | {"memory_growth": growth.read()}


def tokens_of(workdir):
    [folder] = (workdir / "dump" / "tokens" / "train").iterdir()
    store = TokenStore(folder)
    return store.ids.tolist(), [store.read(row).tolist() for row in range(0, CLIPS, 50)]


def noise():
    for samples in np.random.default_rng(0).uniform(-0.5, 0.5, (1000, 1600)):
        soundfile.write(file := io.BytesIO(), samples, 16000, format="FLAC")
        yield file.getvalue()


def measure():
    files = sorted(harness.find_corpus("librispeech").rglob("*.flac"))[:CLIPS]
    harness.require(files, "the corpus holds no FLAC file.")
    stage = partial(harness.in_new_process, run_stage)

    def folder(kind, contents, *sizes):
        build = partial(write_corpus, kind, contents, *sizes)
        return harness.cached("shards", build, kind, sizes, len(contents), CONFIG)

    speech = [path.read_bytes() for path in files]
    folders = {kind: folder(kind, speech, CLIPS, PER_SHARD) for kind in ("loose", *KINDS)}
    for workdir in folders.values():
        stage(workdir, 1), stage(workdir, 2)
    sides = {kind: partial(stage, workdir, 4) for kind, workdir in folders.items()}
    runs = {kind: harness.medians(one) for kind, one in harness.alternate(sides, 3).items()}
    tokens = list(map(tokens_of, folders.values()))
    harness.require(all(one == tokens[0] for one in tokens), "the tokens differ.")

    scale = {}
    for kind in "tar", "parquet":
        for size in SMALL, LARGE:
            workdir = folder(kind, list(noise()), size, PER_SYNTHETIC_SHARD)
            scale[f"{kind}, {size}"] = {f"stage {n}": stage(workdir, n) for n in (1, 2, 4)}
    slowest = max(KINDS, key=lambda kind: runs[kind]["seconds"])
    return harness.compare_times(runs[slowest], runs["loose"]) | {"runs": runs, "scale": scale}
