"""Cross-entropy, summed for each sequence. Nothing is divided here."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from speechlm.data.packing import Labels, Packed
from speechlm.sequence.delay import EMPTY
from speechlm.uploading import on_device

StreamWeights = Mapping[str, tuple[float, ...]]


class Sums(NamedTuple):
    """One element a sequence."""

    loss: Tensor
    """With all weights and label smoothing; the only one with a gradient."""
    weight: Tensor
    """What `loss` is to be divided by."""
    nll: Tensor
    correct: Tensor
    tokens: Tensor
    auxiliary_nll: Tensor
    """Of a family's second loss, such as CTC. These are not in the three above."""
    auxiliary_correct: Tensor
    auxiliary_tokens: Tensor


def target_weights(packed: Packed, stream_weights: StreamWeights) -> Tensor:
    """`Sums.weight`, without running the model."""
    total = torch.zeros(len(packed.lengths))
    for name, labels in packed.labels.items():
        total.index_add_(0, labels.owners, _cell_weights(labels, stream_weights.get(name)).sum(1))
    return total


def sum_losses(scores: Mapping[str, Tensor], packed: Packed, stream_weights: StreamWeights) -> Sums:
    """`scores` are each tokenizer's `token_scores`."""
    device = next(iter(scores.values())).device
    totals = torch.zeros(len(packed.lengths), len(Sums._fields), device=device)
    for name, labels in packed.labels.items():
        weights = _cell_weights(labels, stream_weights.get(name))
        cells, weights, auxiliary, owners = (
            on_device(x, device) for x in (labels.cells, weights, labels.auxiliary, labels.owners)
        )
        present = cells != EMPTY
        loss, nll, correct = scores[name].unbind(dim=-1)
        columns = [loss * weights, weights]
        for counted in (present & ~auxiliary[:, None], present & auxiliary[:, None]):
            columns += [nll.detach() * counted, correct.detach() * counted, counted]
        rows = torch.stack([column.sum(dim=1, dtype=torch.float32) for column in columns], dim=1)
        totals = totals.index_add(0, owners, rows)
    return Sums(totals[:, 0], *totals.detach()[:, 1:].unbind(dim=1))


def _cell_weights(labels: Labels, stream_weights: tuple[float, ...] | None) -> Tensor:
    weights = (labels.cells != EMPTY) * labels.weights[:, None]
    return weights if stream_weights is None else weights * weights.new_tensor(stream_weights)
