"""One exact step, of training or validation, from any number of passes on each rank."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from speechlm.config import TrainConfig
from speechlm.errors import UserError
from speechlm.nn.transfer import on_device
from speechlm.train.contract import Criterion, Pass, Tally
from speechlm.train.deepspeed.engine import Engine
from speechlm.train.feed import Step
from speechlm.train.ranks import Ranks


class Stepper:
    def __init__(self, engine: Engine, config: TrainConfig, ranks: Ranks) -> None:
        self._engine, self._config, self._ranks = engine, config, ranks
        # Of this step's passes. It stays empty on a pipeline's earlier stages.
        self._statistics: list[Tensor] = []

    def train(self, criterion: Criterion, step: Step, lr: float) -> tuple[Tally, float]:
        """With the gradient's norm. If that is not finite, the update was skipped."""
        passes, self._statistics = criterion.passes(step.batch), []
        share = partial(self._share_of_loss, step, self._weight_ahead(step, passes))
        with self._explaining(criterion):
            self._engine.train([(one.inputs, partial(share, one)) for one in passes], lr)
        norm = self._engine.gradient_norm().reshape(1)
        if self._statistics:
            norm = on_device(norm, self._statistics[0].device)
        fetched = torch.cat([norm, *self._statistics]).cpu()  # The step's one wait for the device.
        self._engine.settle(applied=math.isfinite(fetched[0]))
        return _tally(criterion, step, fetched[1:]), fetched[0].item()

    @torch.no_grad()
    def evaluate(self, criterion: Criterion, step: Step) -> Tally:
        passes, self._statistics = criterion.passes(step.batch), []
        share = partial(self._share_of_loss, step, 1.0)
        with self._explaining(criterion):
            self._engine.evaluate([(one.inputs, partial(share, one)) for one in passes])
        return _tally(criterion, step, torch.cat(self._statistics or [torch.empty(0)]).cpu())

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

    @contextmanager
    def _explaining(self, criterion: Criterion) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if self._config.compile and "InvalidCxxCompiler" in str(error):
                raise UserError(
                    "train.compile needs a C++ compiler. Install g++, or turn that setting off."
                ) from None
            by_type = isinstance(error, torch.OutOfMemoryError | MemoryError)
            if not by_type and "can't allocate memory" not in str(error):
                raise
            advice = criterion.memory_advice
            raise UserError(f"rank {self._ranks.rank} ran out of memory. {advice}") from None


def _tally(criterion: Criterion, step: Step, statistics: Tensor) -> Tally:
    if step.is_borrowed or not len(statistics):
        return Tally(criterion.no_sums(), 0, [])
    return criterion.tally(step.ids, step.batch, statistics)
