"""Stage 5's criterion: a `Network`'s loss on the micro-batches of a `ShardedIterFactory`.

Statistics travel as sums and counts, and are divided once, after the all-reduce.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from speechlm.config import TrainConfig
from speechlm.data.dataset import Dataset
from speechlm.data.iter_factory import MicroBatch
from speechlm.nn.loss import Sums, target_weights
from speechlm.nn.network import ByHead, Network
from speechlm.nn.transfer import on_device
from speechlm.train.contract import Loss, Pass, Tally

# Checkpoints store rows of these, so new ones go last.
COLUMNS = *Sums._fields[:5], "examples", "positions", *Sums._fields[5:]


class TokenLoss:
    """Its sums have a row for each dataset."""

    unit = "tokens"

    def __init__(
        self, model: Network, datasets: Sequence[Dataset], config: TrainConfig, *, training: bool
    ) -> None:
        self._model, self._datasets = model, datasets
        self._config, self._training = config, training
        self.memory_advice = (
            f"Lower train.micro_batch_tokens (now {config.micro_batch_tokens}) and run again: that "
            "keeps every step's examples the same. So do train.activation_checkpointing and "
            "train.zero_stage."
        )

    def passes(self, batch: Sequence[MicroBatch]) -> list[Pass]:
        passes = []
        for micro in batch:
            weight = target_weights(micro.packed, self._config.stream_weights) @ micro.weights
            passes.append(Pass(micro.packed, partial(self._score, micro, weight), weight))
        return passes

    def tally(self, ids: Sequence[str], batch: Sequence[MicroBatch], statistics: Tensor) -> Tally:
        weights = torch.cat([micro.weights for micro in batch]).double()
        lengths = torch.tensor([length for micro in batch for length in micro.packed.sizes])
        datasets = torch.cat([micro.datasets for micro in batch])
        rows = statistics.view(-1, len(Sums._fields)).double()
        rows[:, :2] *= weights[:, None]
        rows = torch.column_stack([rows[:, :5], torch.ones(len(rows)), lengths, rows[:, 5:]])
        real = weights > 0
        sums = self.no_sums().index_add(0, datasets[real], rows[real])
        names = [name for micro in batch for name in micro.ids or [""]]  # A dummy has no id.
        finite = rows[:, 0].isfinite().tolist()
        suspects = [name for name, sound in zip(names, finite, strict=True) if name and not sound]
        return Tally(sums, int(lengths[real].sum()), suspects)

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
