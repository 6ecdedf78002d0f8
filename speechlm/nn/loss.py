"""Cross-entropy, summed for each sequence. Nothing is divided here."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from speechlm.data.packing import Labels, Packed
from speechlm.sequence.delay import EMPTY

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


def sum_losses(
    logits: Mapping[str, Tensor],
    packed: Packed,
    stream_weights: StreamWeights,
    label_smoothing: float = 0.0,
) -> Sums:
    device = next(iter(logits.values())).device
    totals = torch.zeros(len(packed.lengths), len(Sums._fields), device=device)
    for name, labels in packed.labels.items():
        weights = _cell_weights(labels, stream_weights.get(name))
        cells, weights, auxiliary, owners = (
            x.to(device, non_blocking=True)
            for x in (labels.cells, weights, labels.auxiliary, labels.owners)
        )
        present = cells != EMPTY
        log_probs = logits[name].log_softmax(dim=-1)
        loss = nll = -log_probs.gather(-1, cells.clamp(min=0)[..., None]).squeeze(-1)
        if label_smoothing:
            loss = (1 - label_smoothing) * nll - label_smoothing * log_probs.mean(dim=-1)
        correct = nll.detach() <= -log_probs.detach().amax(dim=-1)
        columns = [loss * weights, weights]
        for counted in (present & ~auxiliary[:, None], present & auxiliary[:, None]):
            columns += [nll.detach() * counted, correct & counted, counted]
        rows = torch.stack([column.sum(dim=1, dtype=torch.float32) for column in columns], dim=1)
        totals = totals.index_add(0, owners, rows)
    return Sums(totals[:, 0], *totals.detach()[:, 1:].unbind(dim=1))


def add_at_targets(
    loss: Tensor, terms: Tensor, labels: Labels, stream_weights: tuple[float, ...] | None
) -> Tensor:
    """Each sequence's `loss`, plus the (rows, streams) `terms` with the weights of its targets."""
    weights = _cell_weights(labels, stream_weights).to(loss.device, non_blocking=True)
    if terms.shape != weights.shape:
        raise ValueError(f"a penalty must be (rows, streams), not {tuple(terms.shape)}")
    owners = labels.owners.to(loss.device, non_blocking=True)
    return loss.index_add(0, owners, (terms * weights).sum(dim=1))


def _cell_weights(labels: Labels, stream_weights: tuple[float, ...] | None) -> Tensor:
    weights = (labels.cells != EMPTY) * labels.weights[:, None]
    return weights if stream_weights is None else weights * weights.new_tensor(stream_weights)
