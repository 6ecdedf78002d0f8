import subprocess
import sys
import threading
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import toy
from espnet2.iterators.abs_iter_factory import AbsIterFactory
from sample_data import json_lines, write_files

from speechlm.config import AugmentConfig
from speechlm.data.examples import ExampleSet
from speechlm.data.iter_factory import ShardedIterFactory
from speechlm.data.plan import StepPlan, partition_step
from speechlm.errors import UserError
from speechlm.sequence.builder import Segment, build_example
from speechlm.stages.common.datasets import training_data

AUGMENT = AugmentConfig(
    time_mask=0.2, time_warp=0.5, channel_mask=0.3, channel_shift=1, level_shift=2
)


class MadeUpExamples(ExampleSet):
    def __init__(self, task, lengths):
        self.task, self.lengths = task, lengths

    def id(self, example):
        return str(example)

    def segments(self, example):
        return [Segment("text", "assistant", np.ones((self.lengths[example] - 2, 1), int))]


def factories(datasets, vocabulary, ranks, **options):
    return [
        ShardedIterFactory(datasets, vocabulary, rank=rank, world_size=ranks, **options)
        for rank in range(ranks)
    ]


def test_the_factory_is_espnets_kind():
    assert AbsIterFactory in ShardedIterFactory.__bases__


def test_the_factory_has_a_base_without_espnet():
    script = """
import sys
sys.modules["espnet2"] = None
from speechlm.data.espnet_base import AbsIterFactory
assert AbsIterFactory.__abstractmethods__ == {"build_iter"}
assert AbsIterFactory.__module__.startswith("speechlm")
"""
    subprocess.run([sys.executable, "-c", script], timeout=60, check=True)


@pytest.mark.parametrize("seed", range(40))
def test_an_epoch_yields_every_example_once_in_steps_that_ignore_the_hardware(seed, toy_data):
    generator = np.random.default_rng(seed)
    size, ranks = generator.choice([1, 2, 5, 37, 200]), int(generator.integers(1, 8))
    lengths = generator.integers(3, generator.choice([5, 90]), size)
    textlm = toy_data.train[2]
    datasets = [replace(textlm, weight=1, examples=MadeUpExamples(textlm.examples.task, lengths))]
    options = {"seed": seed, "tokens_per_step": int(generator.choice([1, 60, 700]))}
    micro = int(generator.choice([1, 50, 400]))

    [alone] = factories(datasets, toy_data.vocabulary, 1, micro_batch_tokens=10**6, **options)
    expected = [sorted(step.ids) for step in alone.build_iter(seed + 1)]
    together = factories(datasets, toy_data.vocabulary, ranks, micro_batch_tokens=micro, **options)
    steps = list(zip(*(factory.build_iter(seed + 1) for factory in together), strict=True))

    assert [sorted(name for ids, _ in shares for name in ids) for shares in steps] == expected
    assert all(expected)
    assert sorted(int(name) for ids in expected for name in ids) == list(range(size))
    for shares in steps:
        assert len({len(share.micro_batches) for share in shares}) == 1
        for batch in (batch for share in shares for batch in share.micro_batches):
            assert len(batch.ids) <= 1 or sum(batch.packed.lengths) <= micro


def test_weights_repeat_a_set_and_draw_the_fraction_anew_each_epoch():
    plan = StepPlan([np.full(100, 10), np.full(40, 30)], [2.25, 0.5], 500, seed=0)
    epochs = [Counter(plan.epoch(epoch, True).order.tolist()) for epoch in (1, 2)]
    for counts in epochs:
        assert Counter(counts[n] for n in range(100)) == {2: 75, 3: 25}
        assert Counter(counts[n] for n in range(100, 140)) == {0: 20, 1: 20}
    assert epochs[0] != epochs[1]
    sizes = [plan.epoch(1, True).step(n).lengths.sum() for n in range(plan.steps_per_epoch)]
    assert max(sizes) - min(sizes) <= 60 and np.mean(sizes) <= 500


def test_many_ranks_get_nearly_equal_work():
    lengths = np.random.default_rng(0).integers(20, 600, 20000)
    loads = [
        sum(lengths[b].sum() for b in batches) for batches in partition_step(lengths, 256, 8000)
    ]
    assert max(loads) / np.mean(loads) < 1.03


def test_starting_late_reads_only_what_it_yields(toy_data, monkeypatch):
    [factory] = factories(
        toy_data.train, toy_data.vocabulary, 1, tokens_per_step=70, micro_batch_tokens=70
    )
    whole, reads, real = [step.ids for step in factory.build_iter(2)], [], ExampleSet.segments
    monkeypatch.setattr(ExampleSet, "segments", lambda self, n: reads.append(n) or real(self, n))
    assert [step.ids for step in factory.build_iter(2, start_step=5)] == whole[5:]
    assert len(reads) == sum(map(len, whole[5:])) > 0


def test_batches_for_an_accelerator_are_pinned_in_the_background(toy_data, monkeypatch):
    threads, chosen, device = {}, [], torch.device("cuda", 3)

    def pin(tensor):
        copy = tensor.clone()
        copy.is_pinned = lambda: True
        threads[threading.current_thread()] = list(chosen)
        return copy

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.accelerator, "set_device_index", chosen.append)
    options = {"tokens_per_step": 70, "micro_batch_tokens": 999, "accelerator": device}
    [factory] = factories(toy_data.train, toy_data.vocabulary, 1, **options)
    [whole] = next(factory.build_iter(1)).micro_batches
    [(thread, devices)] = threads.items()
    assert thread is not threading.main_thread() and devices[0] == device

    pieces = whole.split(25, toy_data.vocabulary)
    assert len(pieces) > 1 and sorted(i for one in pieces for i in one.ids) == sorted(whole.ids)
    for batch in (whole, *pieces):
        sent = batch.weights, batch.packed.inputs.ids, batch.packed.labels["text"].cells
        assert all(tensor.is_pinned() for tensor in sent)


def test_augmentation_follows_the_example_and_the_epoch_but_not_the_rank(toy_data):
    def inputs(ranks, epoch, augmentation):
        options = {"tokens_per_step": 70, "micro_batch_tokens": 1, "augmentation": augmentation}
        return {
            batch.ids[0]: batch.packed.inputs.ids.tolist()
            for factory in factories(toy_data.train[:1], toy_data.vocabulary, ranks, **options)
            for step in factory.build_iter(epoch)
            for batch in step.micro_batches
            if batch.ids
        }

    plain, changed = inputs(1, 1, None), inputs(1, 1, AUGMENT)
    assert changed == inputs(3, 1, AUGMENT) != inputs(1, 2, AUGMENT)
    assert changed != plain == inputs(1, 2, None)
    assert all(len(changed[key]) == len(plain[key]) for key in plain)


def test_speeds_add_copies_of_the_training_set_alone(tmp_path):
    for name in ("train", "valid", "test"):
        toy.write_set(tmp_path / "data" / name, ["red green blue white red"] * 3)
    toy.write_config(tmp_path / "config.yaml", augment={"speeds": [0.5, 1, 1.5]})
    toy.tokenize(tmp_path)
    data = training_data(toy.make_run(tmp_path).workspace())
    train, valid = data.train[0].examples, data.valid[0].examples
    # 0.6 s at 25 frames a second.
    assert [len(train.segments(n)[0].tokens) for n in range(9)] == [30] * 3 + [15] * 3 + [10] * 3
    assert [train.id(n) for n in (1, 4, 7)] == ["u0001"] * 3 and len(valid) == 3


def test_the_index_knows_each_examples_length(toy_data):
    for dataset in toy_data.train:
        examples = dataset.examples
        built = [
            build_example(toy_data.vocabulary, examples.task.name, examples.segments(n)).length
            for n in range(len(examples))
        ]
        assert examples.lengths.tolist() == built


def test_examples_beyond_the_context_are_listed_with_length_and_limit(toy_workdir, toy_data):
    data = training_data(toy.make_run(toy_workdir, "model.max_length=16").workspace())
    whole, kept = toy_data.train[0].examples, data.train[0].examples
    too_long = {whole.id(n): length for n, length in enumerate(whole.lengths) if length > 16}
    listed = kept.left_out()
    assert {item.id for item in listed} == too_long.keys() != set()
    assert len(kept) + len(listed) == len(whole)
    for item in listed:
        assert f"{too_long[item.id]} positions" in item.reason and "is 16" in item.reason
    with pytest.raises(UserError, match=r"no usable example.*model\.max_length"):
        training_data(toy.make_run(toy_workdir, "model.max_length=4").workspace())


def test_a_dialogue_ends_with_its_last_answer_and_is_listed_if_it_has_none(tmp_path):
    for name in "train", "valid", "test":
        turns = [[role, "text", name] for role in ("user", "assistant", "user")]
        rows = [{"example_id": f"u{n:04d}", "messages": turns[: n + 1]} for n in range(3)]
        toy.write_set(folder := tmp_path / "data" / name, ["red"] * 3)
        write_files(folder, {"dialogue.jsonl": json_lines(rows)})
    toy.write_config(tmp_path / "config.yaml", data={"mix": ["dialogue"]})
    toy.tokenize(tmp_path)
    examples = training_data(toy.make_run(tmp_path).workspace()).train[0].examples
    roles = [[one.role for one in examples.segments(n)] for n in range(len(examples))]
    assert roles == [["user", "assistant"]] * 2
    [listed] = examples.left_out()
    assert listed == ("u0000", "dialogue.jsonl", "the assistant has no turn")
