"""The trainer in a user's program, with a plain module and factory, against a plain torch loop."""

import itertools
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import toy
from safetensors.torch import load_file
from support import REPO
from training_programs import EXAMPLE, UNEVEN, Model, batch_of


@pytest.fixture(scope="module")
def runs(tmp_path_factory, partition_everything):
    output, zero_json = tmp_path_factory.mktemp("programs"), partition_everything.partition("=")[2]
    script = REPO / "test/helpers/training_programs.py"
    toy.run_program(output / "log", script, output, zero_json, timeout=400)
    return output


def outcomes(run):
    return list(map(json.loads, (run / "outcomes.jsonl").read_text().splitlines()))


def weights(run, step):
    return load_file(run / "checkpoints" / f"step_{step}" / "model.safetensors")


def losses(run, split="train"):
    return [line["loss"] for line in toy.read_metrics(run, split)]


def mean_loss(model, batches):
    totals, counts = zip(*map(model, batches), strict=True)
    return sum(totals) / sum(counts)


def train_plainly(model, epochs, rates):
    """Each epoch is a list of batches for each rank. Returns the steps' losses."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer, history = torch.optim.AdamW(groups, betas=(0.9, 0.98)), []
    steps = [step for epoch in epochs for step in itertools.zip_longest(*epoch)]
    for step, rate in zip(steps, rates, strict=True):
        optimizer.zero_grad()
        loss = mean_loss(model, [batch for batch in step if batch is not None])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        history.append(loss.item())
    return history


def assert_same_bits(first, second, step):
    torch.testing.assert_close(weights(first, step), weights(second, step), rtol=0, atol=0)
    assert losses(first) == losses(second)
    assert losses(first, "valid") == losses(second, "valid")


def test_the_manuals_program_trains_as_a_plain_loop_does(runs):
    assert len(EXAMPLE.splitlines()) <= 30
    names = {}
    exec(EXAMPLE.partition("with join_ranks")[0], names)

    def batches(sizes, rank, count):
        factory = names["Batches"](sizes, SimpleNamespace(rank=rank, count=count))
        return [batch for _, batch in factory.build_iter(1)]

    torch.manual_seed(0)
    model, run = names["Regression"](4, 1), runs / "example/exp/sum"
    epoch = [batches([2, 3, 5, 8, 13], rank, 2) for rank in (0, 1)]
    assert list(map(len, epoch)) == [3, 2]
    rates = 0.002 + 0.098 * torch.linspace(0, torch.pi / 2, 31)[1:].cos() ** 2
    assert losses(run) == pytest.approx(train_plainly(model, [epoch] * 10, rates.tolist()), 1e-3)
    torch.testing.assert_close(weights(run, 30), model.state_dict())
    valid = mean_loss(model, batches([4, 6, 7], 0, 1)).item()
    assert losses(run, "valid")[-1] == pytest.approx(valid, rel=1e-3)


def test_the_manuals_program_resumes_in_the_middle_of_an_epoch(runs):
    assert "rank 1: step 8," in (runs / "log").read_text()
    assert_same_bits(runs / "resumed_example/exp/sum", runs / "example/exp/sum", 30)


@pytest.mark.parametrize("stage", range(4))
def test_ranks_with_few_batches_or_none_train_as_a_plain_loop_does(runs, stage):
    model, run = Model(), runs / f"zero{stage}"
    epochs = [[list(map(batch_of, sizes)) for sizes in epoch] for epoch in UNEVEN.values()]
    assert losses(run) == pytest.approx(train_plainly(model, epochs, [0.05] * 9), rel=1e-5)
    torch.testing.assert_close(weights(run, 9), model.state_dict())
    [valid] = toy.read_metrics(run, "valid")
    expected = mean_loss(model, list(map(batch_of, [13, 14, 15, 16]))).item()
    assert (valid["loss"], valid["weight"]) == (pytest.approx(expected, rel=1e-5), 58)


@pytest.mark.parametrize("stage", range(4))
def test_they_resume_with_the_same_bits(runs, stage):
    ends = [(one["step"], one["finished"]) for one in outcomes(runs / f"resumed{stage}")]
    assert ends == [(2, False), (5, False), (9, True)]
    assert_same_bits(runs / f"resumed{stage}", runs / f"zero{stage}", 9)


def test_batches_are_cast_to_the_precision(runs):
    assert losses(runs / "bf16") == pytest.approx(losses(runs / "zero0"), rel=0.05)
    assert losses(runs / "bf16") != pytest.approx(losses(runs / "zero0"), rel=1e-4)


def test_bf16_gradients_are_summed_in_fp32_under_every_zero_stage(runs):
    assert json.loads((runs / "norms0.json").read_text()) == pytest.approx([260.25] * 4, rel=1e-6)


@pytest.mark.parametrize("stage", range(4))
def test_master_weights_start_as_rank_0s_and_are_never_rounded(runs, stage):
    saved = weights(runs / f"unrounded{stage}", 1)
    torch.testing.assert_close(saved, Model().state_dict(), rtol=0, atol=0)


def test_a_kill_in_any_part_of_a_background_save_loses_only_that_save(runs):
    assert (runs / "kills").read_text().split() == ["0", "1", "2", "3", "4"]
    assert losses(runs / "killed") == pytest.approx(losses(runs / "zero0"), rel=1e-5)
    torch.testing.assert_close(weights(runs / "killed", 9), weights(runs / "zero0", 9))
    assert {path.name for path in (runs / "killed/checkpoints").iterdir()} == {"step_8", "step_9"}


def test_dropout_shuffling_and_running_statistics_survive_a_resume(runs):
    assert [one["step"] for one in outcomes(runs / "resumed_noisy")] == [6, 12]
    assert_same_bits(runs / "resumed_noisy", runs / "noisy", 12)
    model = Model(torch.nn.Dropout(0.3), torch.nn.BatchNorm1d(5)).eval()
    model.load_state_dict(weights(runs / "noisy", 12))
    expected = mean_loss(model, list(map(batch_of, [13, 14, 15, 16]))).item()
    assert losses(runs / "noisy", "valid") == pytest.approx([expected], rel=1e-5)


def test_a_factory_that_seeks_resumes_on_other_ranks_without_reading_again(runs):
    assert [one["calls"] for one in outcomes(runs / "seeking")] == [
        [[1, 0], [2, 0]],
        [[2, 1], [3, 0]],
    ]
    assert losses(runs / "seeking") == pytest.approx(losses(runs / "unbroken_seeking"), rel=1e-5)


def test_a_finished_run_goes_on_under_a_higher_limit(runs):
    assert [one["step"] for one in outcomes(runs / "extended")] == [4, 4, 7]
    seen = [
        (line["epoch"], line["weight"]) for line in toy.read_metrics(runs / "extended", "train")
    ]
    assert seen == [(1, 2), (1, 3), (1, 4), (2, 2), (2, 3), (2, 4), (3, 2)]


def test_the_last_line_and_validation_of_a_shorter_run_leave_no_trace(runs):
    assert [one["best"] for one in outcomes(runs / "lengthened")] == [[0], [5], [7], [4]]
    assert outcomes(runs / "long")[0]["best"] == [4]
    for step in (4, 9):
        assert_same_bits(runs / "lengthened", runs / "long", step)
    kept = {path.name for path in runs.glob("lengthened/checkpoints/*")}
    assert kept == {"step_0", "step_4", "step_9"}


def test_ranks_wait_for_rank_0_beyond_their_groups_time_out(runs):
    assert (runs / "waited1").read_text() == "done"


def test_a_callback_gets_whole_weights_and_can_choose_the_best(runs):
    run = runs / "evaluated"
    largest = {step: weights(run, step)["layers.0.weight"].max().item() for step in (3, 6, 9)}
    assert {line["step"]: line["largest"] for line in toy.read_metrics(run, "valid")} == largest
    assert outcomes(run)[0]["best"] == sorted(largest, key=largest.get)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("other_ranks", "began on 2 rank.*Resume on 2"),
        ("other_data", "first 2 batches of epoch 1 have other ids"),
        ("other_model", r"layers.2.bias is \(1,\) in .* and \(5,\) in the model"),
        ("loss_alone", r"returned a tensor of shape \[\]. It must return \(loss, weight\)"),
        ("espnet_triple", r"type dict.*must return \(loss, weight\)"),
        ("swapped", "no gradient.*in that order"),
        ("bad_on_one_rank", r"yielded a value of type dict. It must yield \(ids, batch\)"),
        ("empty", "training factory gave no batch in epoch 1"),
        ("empty_valid", "validation factory gave no batch"),
        ("no_factory", "type list.*build_iter"),
        ("misspelt", "schedule.*'cosine'"),
        ("no_effect", "`label_smoothing` has no effect"),
        ("no_such_metric", "best_metric is 'accuracy'"),
        ("wrong_length", "steps_per_epoch is 4, but epoch 1 had 3"),
    ],
)
def test_a_mistake_is_named(runs, name, message):
    assert re.search(message, outcomes(runs / name)[-1]["error"])


def test_a_rank_that_exits_right_after_a_collective_does_not_abort():
    program = """
import sys, torch, torch.distributed as dist
from speechlm.train import join_ranks
with join_ranks():
    held_by_an_engine = dist.group.WORLD
    sys.setswitchinterval(100)  # Gloo's thread is kept waiting, as on a busy machine.
    dist.all_reduce(torch.ones(1 << 22), async_op=True)
    sum(range(10**7))
"""
    subprocess.run([sys.executable, "-c", program], timeout=120, check=True)
