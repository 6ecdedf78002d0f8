"""Checkpoints of whole fp32 tensors, which load on any number of ranks under any ZeRO stage."""

import logging
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from speechlm.errors import UserError
from speechlm.storage import discard, read_versioned, remove, staged_dir, write_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 4
STATE = "state.json"
WEIGHTS = "model.safetensors"
MOMENTS = "optimizer.safetensors"
FILES = WEIGHTS, MOMENTS, STATE


class Position(NamedTuple):
    """How far the training data has been read."""

    epoch: int
    steps: int
    """Taken in that epoch."""
    ranks: int
    checksum: int
    """Of the ids in those steps."""


class Ranking(NamedTuple):
    """The fields of `TrainState` that a validation changes."""

    best: list[tuple[float, int]]
    validations_since_best: int


@dataclass
class TrainState:
    """With the tensors, all that a resumed run needs."""

    step: int = 0
    updates: int = 0
    """Steps that were not skipped."""
    skipped_in_a_row: int = 0
    best: list[tuple[float, int]] = field(default_factory=list)
    """(cost, step) of the best checkpoints, best first. None that is worse follows step 0."""
    validations_since_best: int = 0
    before_end: Ranking | None = None
    """Without a last validation that came only because the run ended. A longer run takes it up."""
    unlogged_sums: list[list[float]] = field(default_factory=list)
    loss_scaler: dict[str, float] = field(default_factory=dict)
    finished: bool = False
    precision: str = "fp32"
    """What `train.precision: auto` came to when the run began."""
    frozen_digest: str = ""
    """Of the weights that the checkpoint leaves out."""
    position: Position | None = None
    """Only for a factory that cannot seek. For the others, `step` tells it."""

    @property
    def best_steps(self) -> list[int]:
        """Those to average: the untrained model stands alone or not at all."""
        steps = [step for _, step in self.best]
        return [step for step in steps if step] or steps

    def reopen(self) -> None:
        """Back to what a longer run would have at this step."""
        if self.before_end is not None:
            (self.best, self.validations_since_best), self.before_end = self.before_end, None


class Checkpoints:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def path(self, step: int) -> Path:
        return self.directory / f"step_{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(0|[1-9]\d*)", path.name) for path in self.directory.glob("*"))
        return sorted(int(name[1]) for name in names if name)

    @contextmanager
    def staging(self, state: TrainState) -> Iterator[Path]:
        """A folder to put the tensors' files in. Only at the end does it become the checkpoint."""
        path = self.path(state.step)
        plain = {name: value for name, value in asdict(state).items() if value is not None}
        with staged_dir(path, durable=True) as partial:
            if path.is_dir():  # A step that is trained again keeps what the user put there.
                shutil.copytree(
                    path,
                    partial,
                    symlinks=True,
                    ignore=lambda folder, _: FILES if Path(folder) == path else (),
                    dirs_exist_ok=True,
                )
            yield partial
            write_json(partial / STATE, {"format_version": FORMAT_VERSION, **plain})

    def latest(self, *, quiet: bool = False) -> TrainState | None:
        """The newest complete checkpoint from before any damaged best. Says what it passes over."""
        for leftover in self.directory.glob(".step_*.partial"):
            logger.warning(f"passing over {leftover}: its save was interrupted.")
            remove(leftover)
        for leftover in self.directory.glob(".step_*.discarded"):
            remove(leftover)
        return self.resumable(quiet=quiet)

    def resumable(self, *, quiet: bool = True) -> TrainState | None:
        """The same, but it clears nothing away, so another process may be training."""
        steps = self.steps()
        for step in reversed(steps):
            if name := self._unreadable(step):
                reason = f"it is incomplete ({name} is missing or cut short)"
            elif damaged := self._damaged((state := self.read_state(step)).best_steps):
                reason = f"{damaged} is cut short, and is among its best"
            else:
                # Later steps have pruned some, and will beat them again.
                for best in state.best, state.before_end.best if state.before_end else []:
                    best[:] = [one for one in best if (self.path(one[1]) / WEIGHTS).exists()]
                return state
            if not quiet:
                logger.warning(f"passing over {self.path(step)}: {reason}.")
        if any(steps) and all(map(self._unreadable, steps)):
            raise UserError(
                f"no checkpoint in {self.directory} is complete. Restore one, "
                "or start again under another --tag."
            )
        return None

    def is_damaged(self, best_steps: Collection[int]) -> bool:
        """Whether the newest or one of the best is cut short. What was deleted is no damage."""
        return self._damaged([*best_steps, *self.steps()[-1:]]) is not None

    def prune(self, state: TrainState, keep_last: int) -> None:
        """Delete what is neither recent, nor among the best, nor the start that they must beat."""
        complete = [s for s in self.steps() if 0 < s <= state.step and not self._unreadable(s)]
        keep = {*complete[-keep_last:], *state.best_steps}
        keep.update(step for _, step in (state.before_end.best if state.before_end else ()))
        for path in map(self.path, set(complete) - keep):
            if {file.name for file in path.iterdir()} == set(FILES):
                discard(path)
            else:  # The user has put something there.
                for name in FILES:
                    remove(path / name)

    def weights(self, step: int) -> Path:
        """For an export, which needs no optimizer."""
        if name := self._unreadable(step, (WEIGHTS, STATE)):
            raise UserError(
                f"{self.path(step) / name} is missing or cut short, and the model is made from "
                "it. Restore it, or train again under another --tag."
            )
        return self.path(step) / WEIGHTS

    def read_state(self, step: int) -> TrainState:
        plain = read_versioned(self.path(step) / STATE, FORMAT_VERSION)
        del plain["format_version"]
        plain["best"] = [tuple(entry) for entry in plain["best"]]
        if "before_end" in plain:
            best, since = plain["before_end"]
            plain["before_end"] = Ranking([tuple(entry) for entry in best], since)
        if "position" in plain:
            plain["position"] = Position(*plain["position"])
        return TrainState(**plain)

    def _unreadable(self, step: int, names: Collection[str] = FILES) -> str | None:
        return next((name for name in names if not _is_whole(self.path(step) / name)), None)

    def _damaged(self, steps: Collection[int]) -> Path | None:
        paths = (self.path(step) / name for step in steps for name in FILES)
        return next((path for path in paths if path.exists() and not _is_whole(path)), None)


def _is_whole(path: Path) -> bool:
    try:
        if path.name == STATE:
            return path.read_bytes().rstrip().endswith(b"\n}")
        with safe_open(path, "numpy"):
            return True
    except (OSError, SafetensorError):
        return False
