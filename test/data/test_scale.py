"""What must hold at sizes beyond the toy corpus: the plan, bounded memory, a quick start."""

import hashlib
import os
import shutil
import tracemalloc
from functools import partial

import numpy as np
import pytest
import toy
from support import speechlm

from speechlm.data import examples
from speechlm.data.plan import StepPlan, partition_step
from speechlm.formats.datadir import write_data_dir
from speechlm.stages.common import pipeline
from speechlm.stages.common.datasets import training_data


def scattered_lengths(size, salt=0):
    return (20 + (np.arange(size) * 7919 + salt) ** 2 % 100003 % 700).astype(np.int32)


@pytest.mark.parametrize(
    ("sizes", "weights", "tokens", "seed", "epoch", "shuffle", "released"),
    [
        ([1000], [1], 4000, 0, 1, True, "111255d880e3c4cc"),
        ([1000], [1], 4000, 0, 1, False, "10c3388af1f93643"),
        ([300, 7, 20000], [2.25, 1, 0.4], 9000, 3, 2, True, "ded4a0b9308aa267"),
        ([50], [1], 1, 1, 1, True, "4e46171e17de6840"),
        ([50, 0, 30], [1, 1, 1.5], 500, 1, 7, True, "cf97a4a314218e68"),
        ([1_500_000, 200_000], [1, 0.7], 10**6, 5, 3, True, "86c51f8a40591c72"),
    ],
)
def test_steps_hold_the_examples_that_released_checkpoints_expect(
    sizes, weights, tokens, seed, epoch, shuffle, released
):
    lengths = [scattered_lengths(size, salt) for salt, size in enumerate(sizes)]
    plan = StepPlan(lengths, weights, tokens, seed)
    steps, content = plan.epoch(epoch, shuffle), hashlib.sha256()
    for number in range(plan.steps_per_epoch):
        content.update(np.array(steps.step(number), "<i8").tobytes() + b"|")
    assert content.hexdigest()[:16] == released


@pytest.mark.parametrize("tokens_per_rank", [4000, 8000, 16000])
@pytest.mark.parametrize("corpus", ["even", "long tail", "audiobook"])
def test_ranks_get_the_same_tokens_within_3_percent(corpus, tokens_per_rank):
    generator, size = np.random.default_rng(0), 200_000
    nearly_full = generator.normal(780, 70, size)  # Cut at pauses to just under a limit.
    lengths = {
        "even": generator.uniform(20, 600, size),
        "long tail": generator.lognormal(5.8, 0.6, size).clip(20, 2000),
        "audiobook": np.where(np.arange(size) % 5, nearly_full, generator.uniform(80, 650, size)),
    }[corpus].astype(np.int32)
    plan = StepPlan([lengths], [1], 1024 * tokens_per_rank, seed=0).epoch(1, shuffle=True)
    for number in range(3):
        step = plan.step(number).lengths
        shares = [[n for batch in rank for n in batch] for rank in partition_step(step, 1024, 8000)]
        assert sorted(n for share in shares for n in share) == list(range(len(step)))
        loads = np.array([step[share].sum() for share in shares])
        assert np.abs(loads / loads.mean() - 1).max() < 0.03


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_stage_4_holds_a_shard_at_a_time_and_redoes_only_the_missing(tmp_path):
    # One long label, so that the table is large and its tokens are quick to make.
    table = dict.fromkeys((f"u{number:05}" for number in range(4000)), "x" * 5000)
    write_data_dir(tmp_path / "data" / "train", {"utt2kind": table})
    toy.write_config(
        tmp_path / "config.yaml",
        tasks={"kind": {"targets": ["utt2kind"]}},
        data={"mix": ["kind"], "valid_set": "train", "test_sets": []},
    )
    run = toy.make_run(tmp_path)
    pipeline.execute(run, 2)
    for stage in (3, 4):
        pipeline.module(stage)
        assert peak_bytes(partial(pipeline.execute, run, stage)) < 4000 * 5000 / 3

    [store] = (tmp_path / "dump" / "tokens" / "train").iterdir()
    whole = contents(store)
    times = {path: path.stat().st_mtime_ns for path in store.glob("shards/*/tokens.bin")}
    (store / "tokens.json").unlink()
    shutil.rmtree(store / "shards" / "3")
    pipeline.execute(run, 4)
    redone = [path.parent.name for path, time in times.items() if path.stat().st_mtime_ns != time]
    assert redone == ["3"] and len(times) > 3 and contents(store) == whole


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize("task", ["asr", "dialogue"])
def test_the_example_index_is_the_same_in_blocks_of_any_size(task, tmp_path, monkeypatch):
    toy.write_set(tmp_path / "data" / "train", toy.random_sentences(23, seed=0))
    (tmp_path / "data" / "audio" / "train" / "u0005 wav.wav").unlink()
    toy.write_config(
        tmp_path / "config.yaml",
        data={"mix": [task], "valid_set": "train", "test_sets": []},
        model={"max_length": 20 if task == "asr" else 28},
    )
    toy.tokenize(tmp_path)
    workspace, folder = toy.make_run(tmp_path).workspace(), tmp_path / "dump" / "examples"
    made = training_data(workspace).train[0].examples
    assert len(made) > 4 and len(made.left_out()) > 1
    whole = contents(folder)
    shutil.rmtree(folder)
    monkeypatch.setattr(examples, "_EXAMPLES_AT_ONCE", 4)
    training_data(toy.make_run(tmp_path).workspace())
    assert contents(folder) == whole


def test_a_rank_indexes_and_plans_without_holding_the_set(tmp_path, monkeypatch):
    toy.write_set(tmp_path / "data" / "train", toy.random_sentences(5, seed=0))
    toy.write_config(tmp_path / "config.yaml", data={"valid_set": "train", "test_sets": []})
    toy.tokenize(tmp_path)
    size = 300_000
    for store in (tmp_path / "dump" / "tokens" / "train").iterdir():
        np.save(store / "ids.npy", (np.arange(size) + size).astype("S6"))
        np.save(store / "index.npy", np.resize(np.load(store / "index.npy"), size))
    monkeypatch.setattr(examples, "_EXAMPLES_AT_ONCE", 5000)

    def start():
        made = training_data(toy.make_run(tmp_path).workspace()).train[0].examples
        assert len(StepPlan([made.lengths], [1], 8000, seed=0).epoch(1, True).order) == size

    assert peak_bytes(start) < 20 * size


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["validate", "."], ["score", "--ref", "text", "--hyp", "text", "--alignments"]],
)
def test_light_commands_finish_without_torch(arguments, tmp_path):
    toy.write_set(tmp_path / "set", ["red green"])
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = speechlm(*arguments, cwd=tmp_path / "set", env=environment)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "speechlm" in imported and "torch" not in imported
