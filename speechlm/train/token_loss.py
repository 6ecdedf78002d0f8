"""Stage 5's criterion: a `Network`'s loss on the micro-batches of a `ShardedIterFactory`.

Statistics travel as sums and counts, and are divided once, after the all-reduce.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from speechlm.config import TrainConfig
from speechlm.data.dataset import Dataset
from speechlm.data.micro_batch import MicroBatch
from speechlm.errors import UserError
from speechlm.nn.loss import Sums, target_weights
from speechlm.nn.network import ByHead, Network
from speechlm.train.contract import Loss, Pass, Tally
from speechlm.uploading import on_device

# Checkpoints store rows of these, so new ones go last.
COLUMNS = *Sums._fields[:5], "examples", "positions", *Sums._fields[5:]
# Of a micro-batch that did not fit. A little over half, so that it makes two pieces and not three.
SHRUNK_SHARE = 0.6


class TokenLoss:
    """Its sums have a row for each dataset."""

    unit = "tokens"
    peak_speed: float | None = None

    def __init__(self, model: Network, datasets: Sequence[Dataset], config: TrainConfig) -> None:
        self._model, self._datasets = model, datasets
        self._config = config
        self._most_tokens = int(config.micro_batch_tokens)

    def fitted(self, batch: Sequence[MicroBatch]) -> list[MicroBatch]:
        most, vocabulary = self._most_tokens, self._model.vocabulary
        return [piece for micro in batch for piece in micro.split(most, vocabulary)]

    def shrink(self, batch: Sequence[MicroBatch]) -> int:
        largest = max(batch, key=lambda micro: micro.cost)
        if len(largest.ids) <= 1:
            raise UserError(self._too_long(largest))
        self._most_tokens = int(largest.cost * SHRUNK_SHARE)
        return self._most_tokens

    def passes(self, batch: Sequence[MicroBatch]) -> list[Pass]:
        passes = []
        for micro in batch:
            weight = target_weights(micro.packed, self._config.stream_weights) @ micro.weights
            passes.append(Pass(micro.packed, partial(self._score, micro, weight), weight))
        return passes

    def tallier(self, ids: Sequence[str], batch: Sequence[MicroBatch]) -> Callable[[Tensor], Tally]:
        weights = torch.cat([micro.weights for micro in batch]).double()
        lengths = torch.tensor([length for micro in batch for length in micro.packed.sizes])
        datasets = torch.cat([micro.datasets for micro in batch])
        names = [name for micro in batch for name in micro.ids or [""]]  # A dummy has no id.
        return partial(self._tally, names, datasets, lengths, weights)

    def no_sums(self) -> Tensor:
        return torch.zeros(len(self._datasets), len(COLUMNS), dtype=torch.float64)

    def summarise(self, sums: Tensor) -> dict[str, float]:
        """`loss` is the weighted objective; a dataset's own is its plain mean over its targets."""
        overall = dict(zip(COLUMNS, sums.sum(dim=0).tolist(), strict=True))
        record = self._means(overall) | {"loss": _ratio(overall["loss"], overall["weight"])}
        for dataset, row in zip(self._datasets, sums.tolist(), strict=True):
            own = dict(zip(COLUMNS, row, strict=True))
            if own["examples"]:
                record |= {f"{dataset.name}/{key}": mean for key, mean in self._means(own).items()}
        return record

    def _tally(
        self, names: list[str], datasets: Tensor, lengths: Tensor, weights: Tensor, values: Tensor
    ) -> Tally:
        rows = values.view(-1, len(Sums._fields)).double()
        rows[:, :2] *= weights[:, None]
        rows = torch.column_stack([rows[:, :5], torch.ones(len(rows)), lengths, rows[:, 5:]])
        real = weights > 0
        sums = self.no_sums().index_add(0, datasets[real], rows[real])
        finite = rows[:, 0].isfinite().tolist()
        suspects = [name for name, sound in zip(names, finite, strict=True) if name and not sound]
        return Tally(sums, int(lengths[real].sum()), suspects)

    def _too_long(self, micro: MicroBatch) -> str:
        remedy = "raise train.zero_stage or train.pipeline_stages and use more ranks"
        if not micro.ids:
            return f"It has no room even for an empty micro-batch, so {remedy}."
        if not self._config.activation_checkpointing:
            remedy = f"set train.activation_checkpointing=true, or {remedy}"
        return (
            f"The example {micro.ids[0]} of {self._datasets[int(micro.datasets[0])].name}, with "
            f"{micro.cost} positions, does not fit even alone. To make room, {remedy}. To leave "
            "such examples out, lower model.max_length and train under another --tag."
        )

    def _score(self, micro: MicroBatch, weight: Tensor, scores: ByHead) -> Loss:
        sums = self._model.loss(scores, micro.packed, self._config.stream_weights)
        total = sums.loss @ on_device(micro.weights, sums.loss.device)
        return Loss(total, weight, torch.stack(sums, dim=1).detach().flatten())

    def _means(self, sums: dict[str, float]) -> dict[str, float]:
        nll = _ratio(sums["nll"], sums["tokens"])
        means = {
            "loss": nll,
            "accuracy": _ratio(sums["correct"], sums["tokens"]),
            "perplexity": math.exp(min(nll, 700)),
            "examples": round(sums["examples"]),
            "tokens": round(sums["tokens"]),
        }
        if count := sums["auxiliary_tokens"]:
            loss, accuracy = sums["auxiliary_nll"] / count, sums["auxiliary_correct"] / count
            means |= self._model.family.auxiliary_metrics(nll, loss, accuracy)
        return means


def _ratio(total: float, count: float) -> float:
    return total / count if count else math.nan
