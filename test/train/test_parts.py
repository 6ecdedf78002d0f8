"""The trainer's parts that need no ranks."""

import json
import os
import sys
from unittest.mock import Mock

import pytest
import torch
import toy
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from speechlm.config import Config, TrainConfig
from speechlm.config.train import Extension
from speechlm.errors import UserError
from speechlm.train import loggers, optimization, start
from speechlm.train.checkpoints import FILES, Checkpoints, TrainState
from speechlm.train.deepspeed.config import deepspeed_json
from speechlm.train.schedule import Schedule


@pytest.mark.parametrize(
    ("schedule", "theirs", "options"),
    [
        ("cosine", "cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("linear", "polynomial", {"lr_end": 0.2, "power": 1}),
        ("inverse_sqrt", "inverse_sqrt", {}),
        ("constant", "constant_with_warmup", {}),
        (
            "wsd",
            "warmup_stable_decay",
            {"num_decay_steps": 22, "decay_type": "linear", "min_lr_ratio": 0.1},
        ),
    ],
)
def test_a_schedule_gives_transformers_rate_at_every_step(schedule, theirs, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    scheduler, expected = transformers.get_scheduler(theirs, optimizer, 10, 110, options), []
    for _ in range(110):
        optimizer.step()
        scheduler.step()
        expected += scheduler.get_last_lr()
    config = TrainConfig(lr=2.0, warmup_steps=10, schedule=schedule, final_lr_ratio=0.1)
    rates = [optimization.learning_rate(config, step, 110) for step in range(1, 111)]
    if schedule == "wsd":  # Theirs also warms up from the final rate.
        expected[:10] = [0.2 * step for step in range(1, 11)]
    assert rates == pytest.approx(expected)


def rates_of(*extensions, **settings):
    """Of 100 steps. Each extension is its step, and the length that was planned until then."""
    earlier = tuple(Extension(step=step, max_steps=planned) for step, planned in extensions)
    settings = {"lr": 1.0, "max_steps": 100, "warmup_steps": 4, "final_lr_ratio": 0.0} | settings
    schedule = Schedule(TrainConfig(extensions=earlier, **settings), steps_per_epoch=10)
    return [schedule.rate(step) for step in range(1, schedule.last_step + 1)]


@pytest.mark.parametrize(
    ("schedule", "step"), [("constant", 50), ("inverse_sqrt", 50), ("wsd", 40), ("cosine", 3)]
)
def test_an_extension_before_any_decay_gives_the_longer_runs_rates(schedule, step):
    assert rates_of((step, 50), schedule=schedule) == rates_of(schedule=schedule)


@pytest.mark.parametrize("schedule", ["cosine", "linear", "wsd"])
def test_after_a_decay_the_rate_climbs_to_the_longer_runs_without_a_jump(schedule):
    short, middle, long = (rates_of(schedule=schedule, max_steps=n) for n in (50, 70, 100))
    rates = rates_of((50, 50), (60, 70), schedule=schedule)
    assert rates[:50] == short and rates[53:60] == middle[53:60] and rates[63:] == long[63:]
    assert rates[50:53] == pytest.approx([middle[49 + n] * n / 4 for n in (1, 2, 3)])
    assert middle[59] < rates[60] < rates[61] < rates[62] < long[62]


def test_what_followed_from_the_first_length_stays():
    earlier = Extension(step=0, max_steps=0), Extension(step=20, max_epochs=2)
    unset = {"warmup_steps": None, "valid_every": None, "schedule": "constant"}
    schedule = Schedule(TrainConfig(max_steps=90, extensions=earlier, **unset), steps_per_epoch=10)
    assert (schedule.rate(1), schedule.rate(2)) == (5e-4, 1e-3)
    assert list(filter(schedule.validates, range(1, 91))) == list(range(2, 91, 2))
    assert "the 2 steps of warm-up that it began with, not 9" in schedule.describe_extension()


def test_an_extension_before_the_end_tells_which_end_it_replaces():
    config = TrainConfig(max_steps=90, extensions=(Extension(step=20, max_steps=50),))
    told = Schedule(config, steps_per_epoch=10).describe_extension()
    assert told.startswith("training goes on from step 20 to 90, in place of 50.")


def merged(tmp_path, own, **settings):
    path = tmp_path / "ds.json"
    path.write_text(json.dumps(own, indent=1))
    return deepspeed_json(TrainConfig(deepspeed_config=str(path), **settings), parameters=10)


def test_a_users_json_is_merged_in(tmp_path):
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 7}
    own = {"zero_optimization": zero, "gradient_clipping": "auto", "wall_clock_breakdown": True}
    own |= {"flops_profiler": {"enabled": False}}
    result = merged(tmp_path, own, zero_stage=2, clip_norm=3.0)
    assert zero.items() <= result["zero_optimization"].items()
    assert (result["gradient_clipping"], result["wall_clock_breakdown"]) == (3.0, True)
    assert result["flops_profiler"] == {"enabled": False}


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"zero_optimization": {"stage": 3}}, r"ds.json:3: .*conflicts.*train.zero_stage"),
        ({"bf16": {"enabled": True}}, "train.precision"),
        ({"optimizer": {"type": "Adam"}}, "train.lr"),
        ({"gradient_accumulation_steps": 4}, "train.tokens_per_step"),
        ({"zero_optimisation": {"stage": 0}}, r"ds.json:2: .*'zero_optimization'"),
        ({"zero_optimization": {"offload_param": {"devise": "cpu"}}}, r"ds.json:4: .*'device'"),
        ({"activation_checkpointing": True}, "ds.json:2: activation_checkpointing is a section"),
        ({"data_types": "fp32"}, "ds.json:2: data_types is a section"),
        ({"zero_optimization": 3}, "ds.json:2: zero_optimization is a section"),
        ({"dump_state": {"enabled": True}}, "ds.json:2: dump_state is no section"),
        ({"fp16": {"loss_scale": {"type": 1}}}, "ds.json:3: fp16.loss_scale is no section"),
        ({"steps_per_print": "often"}, "ds.json:2: steps_per_print is 'often'. Set it to a number"),
        ([], "ds.json:1: a DeepSpeed config is one JSON object"),
    ],
)
def test_a_conflict_or_a_misspelt_key_is_an_error(tmp_path, own, message):
    with pytest.raises(UserError, match=message):
        merged(tmp_path, own)


def test_overlapping_is_refused_in_a_pipeline(tmp_path):
    with pytest.raises(UserError, match=r"overlap_comm.*Remove it"):
        merged(tmp_path, {"zero_optimization": {"overlap_comm": True}}, pipeline_stages=2)


def test_tensorboard_and_offline_wandb_get_the_figures(tmp_path):
    pytest.importorskip("wandb")
    sinks = loggers.Loggers(tmp_path, TrainConfig(wandb_mode="offline"), 0)
    sinks.write({"step": 3, "split": "train", "loss": 0.8125})
    sinks.close()
    [event] = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert (event.step, event.value) == (3, 0.8125)
    [run_file] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"train/loss" in run_file.read_bytes() and b"0.8125" in run_file.read_bytes()


def test_a_run_that_is_extended_stays_one_run_in_wandb(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    longer = {"max_steps": 9, "extensions": (Extension(step=5, max_steps=5),)}
    for settings in {"max_steps": 5}, longer, {"max_steps": 9}:
        train = TrainConfig(wandb_mode="offline", **settings)
        loggers.Wandb(tmp_path, train, Config(train=train))
    first, extended, other = (call.kwargs["id"] for call in wandb.init.call_args_list)
    assert first == extended != other


def test_wandb_is_not_done_without_if_it_is_asked_for_and_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="wandb"):
        loggers.Loggers(tmp_path, TrainConfig(wandb_mode="offline", tensorboard=False), 0)


def test_a_failing_logger_does_not_stop_the_others(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(loggers.TensorBoard, "write", lambda *_: 1 / 0)
    monkeypatch.setattr(loggers.Wandb, "__init__", lambda *_: 1 / 0)
    sinks = loggers.Loggers(tmp_path, TrainConfig(wandb_mode="offline"), 0)
    for step in (1, 2):
        sinks.write({"step": step, "split": "train", "loss": 1.0})
    assert len(toy.read_metrics(tmp_path, "train")) == 2
    assert caplog.text.count("training goes on") == 2


def test_averaging_is_the_mean(tmp_path, toy_workdir, toy_data):
    config, checkpoints = toy.make_run(toy_workdir).config, Checkpoints(tmp_path)
    state = start.starting_model(config, toy_data, {}).state_dict()
    for step in (1, 2, 6):
        weights = {name: torch.full_like(tensor, step) for name, tensor in state.items()}
        toy.save_checkpoint(checkpoints, TrainState(step=step), weights, {})
    averaged, _ = start.averaged_model(config, toy_data, {}, checkpoints, [1, 6], tmp_path)
    assert averaged.keys() == state.keys()
    assert all((tensor == 3.5).all() for tensor in averaged.values())


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over(tmp_path):
    (tmp_path / "step_5").mkdir()
    with pytest.raises(UserError, match="no checkpoint"):
        Checkpoints(tmp_path).latest()


def saved(folder, best_at):
    """Checkpoints, each with the steps that were the best when it was saved."""
    checkpoints = Checkpoints(folder)
    for step, best in best_at.items():
        state = TrainState(step=step, best=[(1.0, one) for one in best])
        toy.save_checkpoint(
            checkpoints, state, {"weight": torch.ones(99)}, {"moment": torch.ones(99)}
        )
    return checkpoints


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("cut", "resumed"), [(40, 30), (30, 20), (20, None)])
def test_training_goes_back_to_before_a_damaged_best_or_newest(tmp_path, name, cut, resumed):
    checkpoints = saved(tmp_path, {20: [20, 10], 30: [30, 20], 40: [30, 20]})
    assert not checkpoints.is_damaged([30, 20]) and checkpoints.latest().step == 40
    os.truncate(checkpoints.path(cut) / name, 100)
    assert checkpoints.is_damaged([30, 20])
    state = checkpoints.latest()
    assert (state and state.step) == resumed
    assert state is None or 10 not in state.best_steps, "it was pruned"


def test_what_a_kill_left_of_a_pruned_checkpoint_is_cleared_away(tmp_path, monkeypatch):
    checkpoints = saved(tmp_path, {1: [], 2: []})
    with monkeypatch.context() as killed:
        killed.setattr("speechlm.storage.remove", lambda _: None)
        checkpoints.prune(checkpoints.latest(), keep_last=1)
    assert len([*tmp_path.iterdir()]) == 2
    assert checkpoints.latest().step == 2 and [*tmp_path.iterdir()] == [checkpoints.path(2)]


def test_pruning_and_saving_again_leave_a_users_files(tmp_path):
    checkpoints = saved(tmp_path, {1: [], 2: [], 3: []})
    mine = [tmp_path / name for name in ("step_1/mine.pth", "step_3/mine.pth", ".step_3.notes")]
    for path in mine:
        path.write_text("mine")
    saved(tmp_path, {3: []}).prune(checkpoints.latest(), keep_last=1)
    left = {path for path in tmp_path.rglob("*") if path.is_file()}
    assert left == {*mine, *(checkpoints.path(3) / name for name in FILES)}
