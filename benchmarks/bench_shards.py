"""Stage 4 from shards, beside the same FLAC files lying loose.

"ours" is the slowest kind of shard, from the page cache. "evicted" has the same from the disk.
"""

import io
import os
import shutil
import statistics
import tarfile
from functools import partial
from pathlib import Path

import harness
import memory
import numpy as np
import psutil

from speechlm.allocator import keep_some_freed_memory
from speechlm.formats.prepare import prepare
from speechlm.formats.spool import batched
from speechlm.stages.common import pipeline
from speechlm.tokenizers.token_store import TokenStore

CLIPS, PER_SHARD = 4000, 250
KINDS = "tar", "tar.gz", "parquet", "arrow"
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
        if kind in ("parquet", "arrow"):
            import pyarrow.parquet

            audio = [{"bytes": content, "path": f"{key}.flac"} for key, content in batch]
            table = pyarrow.table({"audio": audio, "text": ["some words"] * len(batch)})
            # As Hugging Face writes audio. A dictionary would store the repeated files once.
            if kind == "parquet":
                pyarrow.parquet.write_table(table, path, row_group_size=100, use_dictionary=False)
            else:
                with pyarrow.ipc.new_stream(path, table.schema) as writer:
                    writer.write_table(table, 100)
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


def run_stage(workdir, number, wait=bool):
    workdir = Path(workdir)
    made = {1: "data", 2: "dump", 4: "dump/tokens"}
    shutil.rmtree(workdir / made[number], ignore_errors=True)
    if number == 4:
        harness.run_stages(workdir, 3, 3)
    wait()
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


def corpus_folder(kind, contents, *sizes):
    build = partial(write_corpus, kind, contents, *sizes)
    return harness.cached("shards", build, kind, sizes, len(contents), CONFIG)


def tokenize(workdir, is_evicted):
    """The files' names and inodes stay cached either way, which favours loose files."""
    for path in (Path(workdir) / "corpus").iterdir():
        with path.open("rb", buffering=0) as file:
            if is_evicted:
                os.fsync(file.fileno())  # A page that is still to be written would stay.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not is_evicted and file.read(1 << 16):
                pass
    keep_some_freed_memory()  # As each job of a recipe does.
    wait = bool if is_evicted else harness.wait_for_turn
    counters = psutil.Process().io_counters
    before, run = counters().read_bytes, run_stage(workdir, 4, wait)
    return run | {"megabytes_from_disk": (counters().read_bytes - before) / 1e6}


def compare(folders, is_evicted):
    if is_evicted:  # Not in slices: the disk would go on reading for a side that stands still.
        job = partial(harness.in_new_process, tokenize)
        found = harness.alternate({k: partial(job, one, True) for k, one in folders.items()}, 3)
    else:
        found = harness.in_slices(tokenize, {k: (one, False) for k, one in folders.items()}, 3)
    runs = {kind: harness.medians(own) for kind, own in found.items()}
    tokens = list(map(tokens_of, folders.values()))
    harness.require(all(one == tokens[0] for one in tokens), "the tokens differ.")
    seconds = {kind: np.array([run["seconds"] for run in own]) for kind, own in found.items()}
    each = {kind: sorted((seconds["loose"] / seconds[kind]).tolist()) for kind in KINDS}
    slowest = min(KINDS, key=lambda kind: statistics.median(each[kind]))
    figures = {"ratio": statistics.median(each[slowest]), "ratios": each, "runs": runs}
    return harness.compare_times(runs[slowest], runs["loose"]) | figures


def measure():
    files = sorted(harness.find_corpus("librispeech").rglob("*.flac"))[:CLIPS]
    harness.require(files, "the corpus holds no FLAC file.")
    speech = [path.read_bytes() for path in files]
    folders = {kind: corpus_folder(kind, speech, CLIPS, PER_SHARD) for kind in ("loose", *KINDS)}
    for workdir in folders.values():
        for number in 1, 2:
            harness.in_new_process(run_stage, workdir, number)
        # Not in a timed run's process, where it would fill the cache and import pyarrow.
        harness.in_new_process(harness.run_stages, workdir, 3, 3)
    return compare(folders, is_evicted=False) | {"evicted": compare(folders, is_evicted=True)}
