"""Checkpoints of whole fp32 tensors, which load on any number of ranks under any ZeRO stage."""

import logging
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from speechlm.errors import UserError
from speechlm.storage import discard, read_versioned, remove, staged_dir, write_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
STATE = "state.json"
WEIGHTS = "model.safetensors"
MOMENTS = "optimizer.safetensors"


@dataclass
class TrainState:
    """With the tensors, all that a resumed run needs."""

    step: int = 0
    updates: int = 0
    """Steps that were not skipped."""
    skipped_in_a_row: int = 0
    best: list[tuple[float, int]] = field(default_factory=list)
    """(cost, step) of the checkpoints to average, best first."""
    validations_since_best: int = 0
    unlogged_sums: list[list[float]] = field(default_factory=list)
    loss_scaler: dict[str, float] = field(default_factory=dict)
    finished: bool = False
    frozen_digest: str = ""
    """Of the weights that the checkpoint leaves out."""


class Checkpoints:
    """Only rank 0 writes."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def path(self, step: int) -> Path:
        return self.directory / f"step_{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(0|[1-9]\d*)", path.name) for path in self.directory.glob("*"))
        return sorted(int(name[1]) for name in names if name)

    def save(
        self, state: TrainState, weights: dict[str, Tensor], moments: dict[str, Tensor]
    ) -> None:
        path = self.path(state.step)
        try:
            with staged_dir(path, durable=True) as partial:
                save_file(weights, partial / WEIGHTS)
                save_file(moments, partial / MOMENTS)
                write_json(partial / STATE, {"format_version": FORMAT_VERSION, **asdict(state)})
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"cannot save {path}: {error}. The earlier checkpoints are intact; "
                "make room, then run the same command to resume."
            ) from None

    def latest(self) -> TrainState | None:
        """The newest complete checkpoint. Says which ones it passes over."""
        for leftover in self.directory.glob(".step_*"):
            if leftover.suffix == ".partial":
                logger.warning(f"passing over {leftover}: its save was interrupted.")
            remove(leftover)
        steps = self.steps()
        for step in reversed(steps):
            if (damage := self._damage(step)) is None:
                return self.read_state(step)
            logger.warning(f"passing over {self.path(step)}: it is incomplete ({damage}).")
        if steps:
            raise UserError(
                f"no checkpoint in {self.directory} is complete. Restore one, "
                "or start again under another --tag."
            )
        return None

    def prune(self, state: TrainState, keep_last: int) -> None:
        """Delete what is neither recent nor among the best. Other files are left alone."""
        complete = [s for s in self.steps() if s <= state.step and self._damage(s) is None]
        keep = {*complete[-keep_last:], *(step for _, step in state.best)}
        for step in set(complete) - keep:
            discard(self.path(step))

    def usable(self, steps: Collection[int]) -> list[int]:
        for step in steps:
            if damage := self._damage(step):
                logger.warning(f"passing over {self.path(step)}: it is incomplete ({damage}).")
        return [step for step in steps if self._damage(step) is None]

    def read_state(self, step: int) -> TrainState:
        plain = read_versioned(self.path(step) / STATE, FORMAT_VERSION)
        del plain["format_version"]
        plain["best"] = [tuple(entry) for entry in plain["best"]]
        return TrainState(**plain)

    def _damage(self, step: int) -> str | None:
        for name in (WEIGHTS, MOMENTS):
            try:
                with safe_open(self.path(step) / name, "pt"):
                    pass
            except (OSError, SafetensorError):
                return f"{name} is missing or cut short"
        state = self.path(step) / STATE
        if not (state.is_file() and state.read_bytes().rstrip().endswith(b"\n}")):
            return f"{STATE} is missing or cut short"
        return None
