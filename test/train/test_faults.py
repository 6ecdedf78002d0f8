"""Stops, bad numbers and unreadable data, on two real ranks. Faults strike rank 1."""

import json
import re

import pytest
import torch
import toy
from safetensors.torch import load_file

NOISY = [
    "model.dropout=0.2",
    "augment={time_mask: 0.2, time_warp: 0.3, level_shift: 1, condition_dropout: 0.3}",
    "train.micro_batch_tokens=25",
    "train.log_every=4",
    "train.max_steps=10",
]
MODES = [(stage, precision) for precision in ("fp32", "bf16") for stage in (0, 1, 2, 3)]
MODES += [(0, "fp16"), (2, "fp16")]
SIGNALS = "SIGTERM", "SIGUSR1", "SIGINT"
SPOILED = [(stage, precision, "nan") for stage, precision in MODES[:8]]
SPOILED += [(0, "fp32", "inf"), (0, "fp32", "gradient"), (2, "bf16", "gradient")]
METRICS = {"loss": min, "textlm/valid/loss": min, "tts/valid/accuracy": max}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, train_scenarios, partition_everything):
    def mode(stage, precision):
        return [f"train.zero_stage={stage}", f"train.precision={precision}", partition_everything]

    scenarios = []
    for number, (stage, precision) in enumerate(MODES):
        # CPUs without fp16 units still compute it, slowly, which is enough to test loss scaling.
        run = {"set": [*NOISY, *mode(stage, precision)], "has_fp16": True}
        stop = {"signal_at": 6, "signal": SIGNALS[number % 3]}
        scenarios.append({"name": f"whole{stage}{precision}", **run})
        scenarios.append({"name": f"stopped{stage}{precision}", **run, **stop})
        scenarios.append({"name": f"stopped{stage}{precision}", **run})
    every_step = ["train.max_steps=4", "train.save_every=1", "train.keep_last=9"]
    for stage, precision, how in SPOILED:
        settings = [*every_step, *mode(stage, precision)]
        name = f"spoiled{stage}{precision}{how}"
        scenarios.append({"name": name, "set": settings, "spoil_at": [2], "spoil": how})
    # All validations but those of steps 2 and 6 are made to look bad.
    worse = {"spoil_at": [f"valid {step}" for step in (4, *range(8, 21))], "spoil": "100"}
    keeping = ["train.keep_best=2", "train.keep_last=1", "train.save_every=1"]
    best = {"set": ["train.valid_every=2", *keeping], **worse}
    scenarios += [
        {"name": "plain", "set": ["train.max_steps=10", "train.log_every=4"]},
        {"name": "hopeless", "set": ["train.max_skipped_steps=3"], "spoil_at": list(range(2, 21))},
        {"name": "nan_valid", "spoil_at": ["valid 20"]},
        {
            "name": "unreadable",
            "set": [*mode(3, "fp32"), "train.micro_batch_tokens=1", "tasks.tts.paced=false"],
            "unreadable": ["u0003", "u0011"],
        },
        {"name": "best", **best, "signal_at": 9},
        {"name": "best", **best},
        {"name": "patience", "set": ["train.valid_every=2", "train.patience=2"], **worse},
        {"name": "no_fp16", "set": ["train.precision=fp16"], "has_fp16": False},
        {"name": "memory", "out_of_memory": True},
        {"name": "timed", "set": ["train.save_every_minutes=1e-9", "train.keep_last=99"]},
        {"name": "epochs", "set": ["train.max_steps=null", "train.max_epochs=1"]},
    ]
    # At this rate the model overfits, and each task does so in its own time.
    choosing = ["train.valid_every=2", "train.keep_best=1", "train.keep_last=1", "train.lr=0.03"]
    for number, metric in enumerate(METRICS):
        settings = [*choosing, f"train.best_metric={metric}"]
        scenarios.append({"name": f"metric{number}", "set": settings})
    scenarios.append({"name": "no_metric", "set": ["train.best_metric=asr/valid/acuracy"]})
    frozen = [*every_step, *mode(3, "fp32"), "train.freeze=[backbone.layers.0, '*.norm.*']"]
    scenarios += [
        {"name": "frozen", "set": frozen, "signal_at": 2},
        {"name": "frozen", "set": frozen},
    ]
    output = tmp_path_factory.mktemp("faults")
    (output / "best" / "checkpoints").mkdir(parents=True)
    (output / "best" / "checkpoints" / "notes.txt").write_text("mine")
    return train_scenarios(2, output, scenarios)


def outcomes(experiment):
    return list(map(json.loads, (experiment / "outcomes.jsonl").read_text().splitlines()))


def weights(experiment, step):
    return load_file(experiment / "checkpoints" / f"step_{step}" / "model.safetensors")


def differing(first, second):
    assert first.keys() == second.keys()
    return {name for name in first if not torch.equal(first[name], second[name])}


def history(experiment):
    keys = "step", "loss", "lr", "examples", "tokens"
    return [[line[key] for key in keys] for line in toy.read_metrics(experiment, "train")]


@pytest.mark.parametrize(("stage", "precision"), MODES)
def test_a_stopped_and_resumed_run_ends_with_the_same_bits(runs, stage, precision):
    whole, stopped = runs / f"whole{stage}{precision}", runs / f"stopped{stage}{precision}"
    first, second = outcomes(stopped)
    assert (first["step"], first["finished"], second["finished"]) == (6, False, True)
    assert second == outcomes(whole)[0]
    assert not differing(weights(whole, 10), weights(stopped, 10))
    assert differing(weights(stopped, 6), weights(stopped, 10))
    assert history(stopped) == history(whole)
    assert history(whole) != history(runs / "plain"), "dropout and augmentation had no effect"


@pytest.mark.parametrize(("stage", "precision", "how"), SPOILED)
def test_all_ranks_skip_an_update_that_is_not_finite(runs, stage, precision, how):
    experiment = runs / f"spoiled{stage}{precision}{how}"
    assert not differing(weights(experiment, 1), weights(experiment, 2))
    assert differing(weights(experiment, 2), weights(experiment, 3))
    assert all(tensor.isfinite().all() for tensor in weights(experiment, 4).values())
    assert outcomes(experiment)[0]["updates"] == 3
    assert "step 2 skipped" in (log := (experiment / "log").read_text())
    assert "Examples: u00" in log


def test_skips_in_a_row_stop_the_run(runs):
    assert "3 steps in a row" in outcomes(runs / "hopeless")[0]["error"]


def test_a_nan_score_is_never_the_best(runs):
    assert [step for _, step in outcomes(runs / "nan_valid")[0]["best"]] == [10]
    assert toy.read_metrics(runs / "nan_valid", "valid")[-1]["loss"] is None


def test_unreadable_tokens_stop_all_ranks(runs):
    error = outcomes(runs / "unreadable")[0]["error"]
    assert re.search("u00(03|11) in .* cannot be read", error)


def test_the_best_and_the_latest_survive_pruning_and_a_resume(runs):
    assert [outcome["step"] for outcome in outcomes(runs / "best")] == [9, 20]
    kept = {path.name for path in (runs / "best" / "checkpoints").iterdir()}
    assert kept == {"notes.txt", "step_2", "step_6", "step_20"}


def test_each_best_metric_picks_its_own_step(runs):
    picked = []
    for number, (metric, best_of) in enumerate(METRICS.items()):
        experiment = runs / f"metric{number}"
        values = {line["step"]: line[metric] for line in toy.read_metrics(experiment, "valid")}
        expected = best_of(reversed(values), key=values.get)  # Of equals, the later.
        assert [step for _, step in outcomes(experiment)[0]["best"]] == [expected]
        kept = {path.name for path in (experiment / "checkpoints").iterdir()}
        assert kept == {f"step_{expected}", "step_20"}
        picked.append(expected)
    assert set(picked[1:]) != {picked[0]}, "every metric agrees with the loss"


def test_a_misspelt_best_metric_is_refused_before_training(runs):
    assert "'asr/valid/accuracy'" in outcomes(runs / "no_metric")[0]["error"]
    assert not (runs / "no_metric" / "metrics.jsonl").exists()


def test_early_stopping_counts_validations_since_the_best(runs):
    [outcome] = outcomes(runs / "patience")
    assert (outcome["finished"], outcome["step"]) == (True, 10)


def test_a_device_without_fp16_says_so(runs):
    assert "does not support. Set it to fp32" in outcomes(runs / "no_fp16")[0]["error"]


def test_running_out_of_memory_names_the_setting(runs):
    error = outcomes(runs / "memory")[0]["error"]
    assert "train.micro_batch_tokens" in error and "every step's examples the same" in error


def test_checkpoints_are_also_saved_by_wall_time(runs):
    assert len(list((runs / "timed" / "checkpoints").iterdir())) == 20


def test_an_epoch_holds_each_task_by_its_weight(runs):
    lines = toy.read_metrics(runs / "epochs", "train")
    seen = {
        task: sum(line.get(f"{task}/train/examples", 0) for line in lines)
        for task in ("asr", "tts", "textlm")
    }
    assert seen == {"asr": 30, "tts": 12, "textlm": 45}


def test_frozen_parameters_do_not_move(runs):
    first, last = weights(runs / "frozen", 1), weights(runs / "frozen", 4)
    frozen = {name for name in first if name.startswith(("backbone.layers.0.", "backbone.norm."))}
    assert differing(first, last) == first.keys() - frozen
