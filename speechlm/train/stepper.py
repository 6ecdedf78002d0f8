"""One exact step, of training or validation, from any number of passes on each rank."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from speechlm.devices import is_out_of_memory
from speechlm.errors import UserError, reworded
from speechlm.train.contract import Criterion, Pass, Tally
from speechlm.train.deepspeed.accelerator import release_memory
from speechlm.train.deepspeed.engine import Call, Engine
from speechlm.train.feed import Step
from speechlm.train.ranks import Ranks
from speechlm.train.restarts import RestartNeeded
from speechlm.uploading import on_device

logger = logging.getLogger(__name__)
logger.setLevel(logging.WARNING)  # On every rank, since no other knows what this one has redone.

STATE_DOES_NOT_FIT = (
    "the weights, their gradients and the optimizer's state do not fit in memory, whatever the "
    "size of a batch. Raise train.zero_stage and use more ranks, offload the optimizer "
    "(docs/training.md), or train fewer parameters."
)


class Result(NamedTuple):
    """Of one step on this rank."""

    ids: Sequence[str]
    tally: Tally
    norm: float
    """Of the gradient. If it is not finite, the update was skipped."""


class _Queued(NamedTuple):
    ids: Sequence[str]
    tally: Callable[[Tensor], Tally]
    values: Tensor
    """On the device: the norm, then the statistics."""


class Stepper:
    """It only queues steps on the device. Nothing waits for them until `results`."""

    def __init__(self, engine: Engine, ranks: Ranks) -> None:
        self._engine, self._ranks = engine, ranks
        # Of this step's passes. It stays empty on a pipeline's earlier stages.
        self._statistics: list[Tensor] = []
        self._queued: list[_Queued] = []

    def train(self, criterion: Criterion, step: Step, lr: float) -> None:
        batch = criterion.fitted(step.batch)
        passes = criterion.passes(batch)
        run, weight = partial(self._engine.train, lr=lr), self._weight_ahead(step, passes)
        while not self._fits(run, step, weight, passes):
            batch = self._smaller(criterion, batch)
            passes = criterion.passes(batch)
        self._queue(criterion, step, batch, self._engine.gradient_norm())

    @torch.no_grad()
    def evaluate(self, criterion: Criterion, step: Step) -> None:
        batch = criterion.fitted(step.batch)
        while not self._fits(self._engine.evaluate, step, 1.0, criterion.passes(batch)):
            batch = self._smaller(criterion, batch)
        self._queue(criterion, step, batch, torch.zeros(()))

    def results(self) -> list[Result]:
        """Of the steps since the last call."""
        queued, self._queued = self._queued, []
        fetched = torch.cat([one.values for one in queued]).cpu()
        parts = fetched.split([len(one.values) for one in queued])
        return [
            Result(one.ids, one.tally(values[1:]), values[0].item())
            for one, values in zip(queued, parts, strict=True)
        ]

    def _queue(self, criterion: Criterion, step: Step, batch: Any, norm: Tensor) -> None:
        if self._statistics:
            norm = on_device(norm, self._statistics[0].device)
        nothing = Tally(criterion.no_sums(), 0, [])
        counts_here = self._statistics and not step.is_borrowed
        tally = criterion.tallier(step.ids, batch) if counts_here else lambda _: nothing
        values = torch.cat([norm.reshape(1), *self._statistics])
        self._queued.append(_Queued(step.ids, tally, values))

    def _fits(
        self,
        run: Callable[[Sequence[Call]], None],
        step: Step,
        weight: float | None,
        passes: Sequence[Pass],
    ) -> bool:
        """Runs the passes, unless memory runs out."""
        self._statistics = []
        try:
            run([(one.inputs, partial(self._share_of_loss, step, weight, one)) for one in passes])
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _smaller(self, criterion: Criterion, batch: Any) -> Any:
        """The batch that did not fit, for another try."""
        rank = self._ranks.rank
        if self._engine.is_updating:
            raise UserError(f"rank {rank}: {STATE_DOES_NOT_FIT}")
        with reworded(f"rank {rank} ran out of memory. "):
            tokens = criterion.shrink(batch)
        if not self._engine.runs_passes_alone:
            raise RestartNeeded(rank, tokens)
        logger.warning(
            f"rank {rank} ran out of memory, and redoes the step in smaller pieces, "
            f"as with train.micro_batch_tokens={tokens}."
        )
        release_memory()
        return criterion.fitted(batch)

    def _weight_ahead(self, step: Step, passes: Sequence[Pass]) -> float | None:
        """Of the whole step, over all ranks, if it is known before the model runs."""
        weights = [one.weight for one in passes if one.weight is not None]
        if not weights:
            return None
        counts_here = self._engine.place.scores and not step.is_borrowed
        return self._ranks.sum(torch.stack(weights).double().sum() * counts_here).item() or 1.0

    def _share_of_loss(
        self, step: Step, step_weight: Tensor | float | None, one: Pass, output: Any
    ) -> Tensor:
        total, weight, statistics = one.score(output)
        self._statistics.append(statistics)
        if step.is_borrowed:
            total, weight = total * 0, weight * 0
        if step_weight is None:
            weight = self._ranks.sum_on_device(weight)
            step_weight = torch.where(weight == 0, 1.0, weight)
        share = total / step_weight
        # A loss that is not finite must show in the gradient, where every rank will see it.
        return share * torch.where(share.detach().isfinite(), 1.0, math.nan)
