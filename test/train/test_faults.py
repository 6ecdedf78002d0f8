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
H100 = "NVIDIA H100 80GB HBM3"
SCARCE = {
    "short_of_memory": ("fp32", {"most": 20, "since": 3}),
    "short_in_backward": ("fp32", {"most": 20, "since": 3, "backward": True}),
    "short_in_bf16": ("bf16", {"most": 20, "since": 3, "backward": True}),
}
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
        {"name": "late_log", "set": ["train.max_steps=4", "train.log_every=4"], "spoil_at": [2]},
        {"name": "timed", "set": ["train.save_every_minutes=1e-9", "train.keep_last=99"]},
        {"name": "epochs", "set": ["train.max_steps=null", "train.max_epochs=1"]},
    ]
    # At this rate the model overfits, and each task does so in its own time.
    choosing = ["train.valid_every=2", "train.keep_best=1", "train.keep_last=1", "train.lr=0.03"]
    for number, metric in enumerate(METRICS):
        settings = [*choosing, f"train.best_metric={metric}"]
        scenarios.append({"name": f"metric{number}", "set": settings})
    short = ["train.max_steps=10", "train.log_every=4"]
    roomy = [*NOISY, "train.micro_batch_tokens=auto"]
    for name, (precision, memory) in SCARCE.items():
        scenarios.append({"name": name, "set": [*roomy, *mode(0, precision)], "memory": memory})
    scenarios += [
        {"name": "too_long", "memory": {"most": 0, "everywhere": True}},
        {"name": "gpu", "set": short, "gpu": H100, "signal_at": 4},
        {"name": "gpu", "set": short, "gpu": "Tesla V100"},
        {"name": "gpu", "set": short},
        {"name": "cpu", "set": short, "signal_at": 4},
        {"name": "cpu", "set": [*short, *mode(3, "auto")], "gpu": H100, "no_compiler": True},
    ]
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


def test_early_stopping_counts_validations_since_the_best(runs):
    [outcome] = outcomes(runs / "patience")
    assert (outcome["finished"], outcome["step"]) == (True, 10)


def test_a_device_without_fp16_says_so(runs):
    assert "does not support. Set it to fp32" in outcomes(runs / "no_fp16")[0]["error"]


@pytest.mark.parametrize("name", SCARCE)
def test_a_step_that_runs_out_of_memory_on_one_rank_is_redone_with_the_same_losses(runs, name):
    precision = SCARCE[name][0]
    experiment, unbroken = runs / name, runs / f"whole0{precision}"
    assert "redoes the step in smaller pieces" in (experiment / "log1").read_text()
    assert "memory" not in (experiment / "log").read_text().partition("first step")[2]
    for split in ("train", "valid"):
        ours, theirs = (toy.read_metrics(folder, split) for folder in (experiment, unbroken))
        for key in ("step", "examples", "tokens", "loss", *["grad_norm"] * (split == "train")):
            expected = [line[key] for line in theirs]
            tolerance = 0.02 if precision == "bf16" and isinstance(expected[0], float) else 2e-5
            assert [line[key] for line in ours] == pytest.approx(expected, rel=tolerance)


def test_an_example_that_does_not_fit_alone_is_named(runs):
    error = outcomes(runs / "too_long")[0]["error"]
    assert re.search(r"example u\d+ of \w+/train, with \d+ positions, does not fit", error)
    assert "train.activation_checkpointing" in error and "micro_batch_tokens" not in error


def steps_taken(experiment):
    return list(map(json.loads, (experiment / "rank0.jsonl").read_text().splitlines()))


def test_a_gpu_begins_in_bf16_and_compiled_and_the_run_keeps_its_precision(runs):
    begun, refused, on_cpu = outcomes(runs / "gpu")
    assert (begun["precision"], on_cpu["precision"], on_cpu["step"]) == ("bf16", "bf16", 10)
    assert "began in bf16" in refused["error"]
    assert [step["graphs"] > 0 for step in steps_taken(runs / "gpu")] == [True] * 4 + [False] * 6


def test_a_run_from_a_cpu_stays_in_fp32_on_a_gpu_that_cannot_compile(runs):
    assert [outcome["precision"] for outcome in outcomes(runs / "cpu")] == ["fp32", "fp32"]
    losses = [[line[1] for line in history(runs / name)] for name in ("cpu", "plain")]
    assert losses[0] == pytest.approx(losses[1], rel=2e-5)
    assert (runs / "cpu" / "log").read_text().count("training without compiling") == 1
    assert steps_taken(runs / "cpu")[-1]["graphs"] == 1, "it tried again"


def test_the_log_shows_mfu_where_the_peak_is_known(runs):
    on_gpu, on_cpu, _ = toy.read_metrics(runs / "gpu", "train")
    layers = sum(t.numel() for name, t in weights(runs / "gpu", 10).items() if ".layers." in name)
    expected = 6 * layers * on_gpu["tokens_per_second"] / (2 * 989e12)
    assert on_gpu["mfu"] == pytest.approx(expected) and "mfu" not in on_cpu
    assert (runs / "gpu" / "log").read_text().count("MFU") == 1


def test_a_skipped_step_is_named_at_the_next_log_line(runs):
    assert "step 2 skipped" in (runs / "late_log" / "log").read_text()
    assert not differing(weights(runs / "late_log", 4), weights(runs / "spoiled0fp32nan", 4))
    assert outcomes(runs / "late_log")[0]["updates"] == 3


def test_between_log_lines_the_hosts_exchange_two_sums_a_step(runs):
    assert [step["host_sums"] for step in steps_taken(runs / "plain")[1:5]] == [2, 2, 2, 3]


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
