"""Training an experiment on, under limits that the user has raised."""

import json
import math
from dataclasses import replace
from pathlib import Path

from speechlm.config import Config, TrainConfig
from speechlm.config.train import Extension, limits_of
from speechlm.errors import UserError
from speechlm.stages.common.record import begun_config
from speechlm.stages.common.workspace import Workspace
from speechlm.train.checkpoints import Checkpoints, TrainState


def with_extension(config: Config, experiment: Path) -> Config:
    """With the experiment's `train.extensions`, and a new one if the limits are not its own."""
    if (begun := begun_config(experiment)) is None:
        return config
    old, given = begun.train, config.train.extensions
    extensions = old.extensions
    # One that was never to be trained has not even the tokens for it.
    if limits_of(old) != limits_of(config.train) and not begun.trains_nothing:
        state = _resumable(experiment)
        extensions += (Extension(step=state.step if state else 0, **limits_of(old)),)
    shared = min(len(given), len(old.extensions))
    if given[:shared] != extensions[:shared] or len(given) > len(extensions):
        return config  # A change like any other.
    return replace(config, train=replace(config.train, extensions=extensions))


def is_asked_for(workspace: Workspace) -> bool:
    """Whether the config has an extension that the experiment has yet to record."""
    begun = workspace.begun
    return begun is not None and begun.config.train.extensions != workspace.config.train.extensions


def check(workspace: Workspace, experiment: Path) -> None:
    """Refuses one that would train no further. The rest of the experiment must be unchanged."""
    from speechlm.train.optimization import planned_steps
    from speechlm.train.validation import is_out_of_patience

    assert workspace.begun is not None
    old, new = workspace.begun.config.train, workspace.config.train
    length = _steps_per_epoch(workspace)
    was, now = planned_steps(old, length), planned_steps(new, length)
    if now < was or _patience(new) < _patience(old):
        again = " ".join(f"--set train.{k}={json.dumps(v)}" for k, v in _changed(old, new).items())
        raise UserError(
            f"{_told(old, new)}. The limits of {experiment} can be raised but not lowered, and it "
            f"is left as it is. To use it, or to go on to step {was}, give {again}. For a shorter "
            "run, use another --tag."
        )
    if (state := _resumable(experiment)) is None:
        raise UserError(
            f"{_told(old, new)}, but {experiment} has no checkpoint left to go on from. To start "
            "from its model instead, set train.init_from to it under another --tag."
        )
    state.reopen()
    if is_out_of_patience(state, new):
        raise UserError(
            f"{_told(old, new)}, but {experiment} stopped early at step {state.step}, after "
            f"{state.validations_since_best} validation(s) without a new best. To train on, "
            "raise train.patience above that, or set it to null."
        )
    if now == was and (new.patience == old.patience or state.step >= now):
        limit = "max_steps" if new.max_steps == now else "max_epochs"
        raise UserError(
            f"{_told(old, new)}, but train.{limit} still ends {experiment} at step {now}. "
            "To train on, raise that too."
        )


def _resumable(experiment: Path) -> TrainState | None:
    try:
        return Checkpoints(experiment / "checkpoints").resumable()
    except UserError:  # Only their weights are left, or not even those.
        return None


def _steps_per_epoch(workspace: Workspace) -> int:
    from speechlm.data.plan import StepPlan
    from speechlm.stages.common.datasets import training_data

    config, datasets = workspace.config, training_data(workspace).train
    lengths, weights = [one.examples.lengths for one in datasets], [one.weight for one in datasets]
    return StepPlan(lengths, weights, config.train.tokens_per_step, config.seed).steps_per_epoch


def _patience(config: TrainConfig) -> float:
    return config.patience or math.inf


def _changed(old: TrainConfig, new: TrainConfig) -> dict[str, int | None]:
    """The old value of each limit that differs."""
    return {name: value for name, value in limits_of(old).items() if value != getattr(new, name)}


def _told(old: TrainConfig, new: TrainConfig) -> str:
    changes = (f"train.{k} was {v}, now {getattr(new, k)}" for k, v in _changed(old, new).items())
    return "; ".join(changes).replace("None", "unset")
