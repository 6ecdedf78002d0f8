"""One exact step, of training or validation, from any number of micro-batches on each rank."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from speechlm.config import Config
from speechlm.data.dataset import Dataset
from speechlm.data.iter_factory import MicroBatch
from speechlm.errors import UserError
from speechlm.nn.loss import Sums, sum_losses, target_weights
from speechlm.nn.network import Logits, on_device
from speechlm.train.engine import Engine, Pass
from speechlm.train.ranks import Ranks
from speechlm.train.statistics import dataset_sums


class Update(NamedTuple):
    sums: Tensor
    """This rank's share of the statistics."""
    gradient_norm: float | None
    """None if the step was skipped."""
    suspects: list[str]
    """If it was skipped, this rank's examples whose own loss was not finite."""


class Stepper:
    def __init__(self, engine: Engine, config: Config, ranks: Ranks) -> None:
        self._engine, self._config, self._ranks = engine, config, ranks
        self._scores = ranks.place(config.train.pipeline_stages).scores

    def train(
        self, datasets: Sequence[Dataset], batches: Sequence[MicroBatch], step: int, lr: float
    ) -> Update:
        """The loss is the sum over every rank's target tokens, divided by their total weight."""
        settings = self._config.train
        weights = (target_weights(b.packed, settings.stream_weights) @ b.weights for b in batches)
        own_weight = torch.stack(list(weights)).double().sum() * self._scores
        total_weight = self._ranks.sum(own_weight).item() or 1.0
        parts: list[Tensor] = []
        score = partial(self._score, parts, settings.label_smoothing, total_weight)
        passes = [Pass(batch.packed, partial(score, batch)) for batch in batches]
        with self._explaining():
            self._engine.train(passes, lr)
        # The step's one transfer from the device.
        norm = self._engine.gradient_norm().reshape(1)
        fetched = torch.cat([on_device(norm, parts[0].device), *parts]) if parts else norm
        fetched = fetched.cpu()
        norm_value, sums = fetched[0].item(), _as_sums(fetched[1:])
        totals = dataset_sums(datasets, batches, sums)
        self._engine.settle(applied := math.isfinite(norm_value))
        if applied:
            return Update(totals, norm_value, [])
        return Update(totals, None, [] if sums is None else _not_finite(batches, sums.loss))

    @torch.no_grad()
    def evaluate(self, datasets: Sequence[Dataset], batches: Sequence[MicroBatch]) -> Tensor:
        parts: list[Tensor] = []
        passes = [Pass(b.packed, partial(self._score, parts, 0.0, 1.0, b)) for b in batches]
        with self._explaining():
            self._engine.evaluate(passes)
        return dataset_sums(datasets, batches, _as_sums(torch.cat(parts).cpu()) if parts else None)

    def _score(
        self,
        parts: list[Tensor],
        smoothing: float,
        total_weight: float,
        batch: MicroBatch,
        logits: Logits,
    ) -> Tensor:
        """Adds the batch's sums to `parts`, which stays empty on a pipeline's earlier stages."""
        sums = sum_losses(logits, batch.packed, self._config.train.stream_weights, smoothing)
        parts.append(torch.stack(sums, dim=1).detach().flatten())
        return sums.loss @ on_device(batch.weights, sums.loss.device) / total_weight

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if "InvalidCxxCompiler" in str(error):
                raise UserError(
                    "train.compile needs a C++ compiler. Install g++, or turn that setting off."
                ) from None
            by_type = isinstance(error, torch.OutOfMemoryError | MemoryError)
            if not by_type and "can't allocate memory" not in str(error):
                raise
            raise UserError(
                f"rank {self._ranks.rank} ran out of memory. Lower train.micro_batch_tokens (now "
                f"{self._config.train.micro_batch_tokens}) and run again: that keeps every step's "
                "examples the same. So do train.activation_checkpointing and train.zero_stage."
            ) from None


def _as_sums(flat: Tensor) -> Sums | None:
    return Sums(*flat.view(-1, len(Sums._fields)).unbind(dim=1)) if len(flat) else None


def _not_finite(batches: Sequence[MicroBatch], losses: Tensor) -> list[str]:
    by_batch = losses.isfinite().split([len(batch.weights) for batch in batches])
    return [
        name
        for batch, flags in zip(batches, by_batch, strict=True)
        for name, finite in zip(batch.ids, flags.tolist(), strict=False)
        if not finite
    ]
