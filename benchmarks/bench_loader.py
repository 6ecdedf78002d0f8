"""Seconds to the first batch of 1,000,000 synthetic sentences, and peak memory, after the imports.

The data is text alone, which is the cheapest for ESPnet to open. Each side starts from what its
preparation leaves: ESPnet from its dataset JSON and length statistics, we from stage 4's tokens.
Our time includes making the example index, which only a first run does.
"""

import json
from functools import partial
from pathlib import Path

import harness
import memory
import numpy as np
import sentencepiece

from speechlm.formats.datadir.sorted_table import SortedTable
from speechlm.formats.datadir.tables import write_rows

EXAMPLES = 1_000_000
BATCH_TOKENS = 8000
CONFIG = f"""
tokenizers: {{text: {{model_type: word}}}}
data: {{mix: [textlm], test_sets: []}}
train: {{tokens_per_step: {BATCH_TOKENS}, micro_batch_tokens: {BATCH_TOKENS}}}
"""


def sentences(count):
    generator, words = np.random.default_rng(count), [f"w{n}" for n in range(2000)]
    for number, length in enumerate(generator.integers(5, 36, count).tolist()):
        drawn = generator.integers(len(words), size=length).tolist()
        yield f"speaker{number // 200:05}-{number:08}", " ".join([words[n] for n in drawn])


def write_corpus(workdir):
    from speechlm.stages.common.datasets import training_data

    for name, count in ("train", EXAMPLES), ("valid", 100):
        write_rows(workdir / "data" / name / "text", sentences(count))
    (workdir / "config.yaml").write_text(CONFIG)
    harness.run_stages(workdir, 2, 4)
    examples = training_data(harness.open_run(workdir).workspace()).train[0].examples
    lengths = {examples.id(n): length for n, length in enumerate(examples.lengths.tolist())}
    entry = {"name": "text1", "path": "data/train/text", "reader": "text"}
    (workdir / "train.json").write_text(json.dumps({"data_entry": [entry], "samples": [*lengths]}))
    with (workdir / "stats_text_only_train.jsonl").open("w") as file:
        file.writelines(json.dumps({key: length}) + "\n" for key, length in lengths.items())


def open_tokenizer(workdir):
    model = harness.open_run(workdir).workspace().tokenizer_dir("text") / "sentencepiece.model"
    return sentencepiece.SentencePieceProcessor(model_file=str(model))


def ours(workdir, indexed=False):
    from rank import first_batch

    costs, _, step = first_batch(workdir, indexed=indexed)
    batch = {}
    for micro_batch in step.micro_batches:
        labels = micro_batch.packed.labels["text"]
        for owner, key in enumerate(micro_batch.ids):
            batch[key] = labels.cells[labels.owners == owner][:-1, 0].tolist()  # Less the end mark.
    return costs | {"batch": batch}


def peer(workdir):
    import os

    import torch
    from espnet2.speechlm.dataloader.iterator import DataIteratorFactory

    os.chdir(workdir)
    tokenizer = open_tokenizer(workdir)

    def collate(items):
        rows = [torch.tensor(tokenizer.encode(entries["text1"])) for _, entries in items]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        return [key[2] for key, _ in items], padded

    before, growth, watch = memory.private(), memory.ResidentGrowth(), harness.Stopwatch()
    factory = DataIteratorFactory(
        "text_only:train:train.json",
        "",
        stats_dir=Path(),
        collate_fn=collate,
        batchfy_method="bucket",
        batch_size=BATCH_TOKENS,
        shuffle=True,
    )
    batches = iter(factory.build_iter())
    ids, padded = next(batches)
    return watch.read() | {
        "resident_growth_mb": growth.read(),
        "imports_mb": before,
        "examples": sum(map(len, factory.batched_examples)),
        "batch": {key: row[row >= 0].tolist() for key, row in zip(ids, padded, strict=True)},
    }


def peak_megabytes(name, side, workdir):
    """Also checks that the side serves every example, and a full batch of the right tokens."""
    result, peak = memory.watch(side, 0.1)
    batch, tokenizer = result["batch"], open_tokenizer(workdir)
    rows = SortedTable(workdir / "dump" / "train" / "text").rows()
    texts = {key: text for key, text in rows if key in batch}
    harness.require(result["examples"] == EXAMPLES, f"{name}: {result['examples']} examples.")
    right = all(tokens == tokenizer.encode(texts[key]) for key, tokens in batch.items())
    full = sum(map(len, batch.values())) > BATCH_TOKENS / 2
    harness.require(right and full, f"{name}: the first batch is not of the data's tokens.")
    # Sampling sees the workers; only the kernel's own figure sees a brief peak.
    return max(peak - result["imports_mb"], result["resident_growth_mb"])


def measure():
    python = harness.peer_python(*harness.LHOTSE)  # ESPnet's loader imports it.
    workdir = harness.cached("loader", write_corpus, EXAMPLES, CONFIG)
    sides = {
        "ours": partial(harness.in_new_process, ours, workdir),
        "peer": partial(harness.in_new_process, peer, workdir, python=python),
    }
    peaks = {name: peak_megabytes(name, side, workdir) for name, side in sides.items()}
    sides["indexed"] = partial(harness.in_new_process, ours, workdir, True)
    times = {name: harness.medians(runs) for name, runs in harness.alternate(sides, 3).items()}
    return harness.compare_times(times["ours"], times["peer"]) | {
        "ours_once_indexed": times["indexed"]["seconds"],
        "ours_mb": peaks["ours"],
        "peer_mb": peaks["peer"],
        "memory_ratio": peaks["peer"] / peaks["ours"],
        "cpu_seconds": {name: one["cpu_seconds"] for name, one in times.items()},
    }
