"""Cross-entropy and CTC, summed for each sequence. Nothing is divided here."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import ctc_loss

from speechlm.data.packing import Labels, Packed, Transcripts
from speechlm.sequence.delay import EMPTY

StreamWeights = Mapping[str, tuple[float, ...]]
# Its key among the logits; no tokenizer can have this name.
CTC = "<ctc>"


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
    """Of CTC, or of Whisper's language token; these are not in the three above."""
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
    sums = Sums(totals[:, 0], *totals.detach()[:, 1:].unbind(dim=1))
    return _with_ctc(sums, logits[CTC], packed.transcripts) if CTC in logits else sums


def add_at_targets(
    loss: Tensor, terms: Tensor, labels: Labels, stream_weights: tuple[float, ...] | None
) -> Tensor:
    """Each sequence's `loss`, plus the (rows, streams) `terms` with the weights of its targets."""
    weights = _cell_weights(labels, stream_weights).to(loss.device, non_blocking=True)
    if terms.shape != weights.shape:
        raise ValueError(f"a penalty must be (rows, streams), not {tuple(terms.shape)}")
    owners = labels.owners.to(loss.device, non_blocking=True)
    return loss.index_add(0, owners, (terms * weights).sum(dim=1))


def _with_ctc(sums: Sums, logits: Tensor, transcripts: Transcripts) -> Sums:
    if not len(transcripts.owners):
        return sums._replace(loss=sums.loss + logits.sum())  # Empty, but it uses the head.
    counts = transcripts.row_counts
    frames = (counts.cumsum(0) - counts) + torch.arange(int(counts.max()))[:, None].minimum(
        counts - 1
    )
    frames, classes, owners, tokens = (
        x.to(logits.device, non_blocking=True)
        for x in (frames, transcripts.classes, transcripts.owners, transcripts.class_counts)
    )
    log_probs = (
        logits.log_softmax(dim=-1).index_select(0, frames.flatten()).unflatten(0, frames.shape)
    )
    # A transcript with more tokens than the audio has frames adds nothing.
    nll = ctc_loss(
        log_probs, classes, counts, transcripts.class_counts, logits.shape[1] - 1, "none", True
    )
    change = transcripts.weight * (nll - sums.loss.index_select(0, owners))
    return sums._replace(
        loss=sums.loss.index_add(0, owners, change),
        auxiliary_nll=sums.auxiliary_nll.index_add(0, owners, nll.detach()),
        auxiliary_tokens=sums.auxiliary_tokens.index_add(0, owners, tokens.float()),
    )


def _cell_weights(labels: Labels, stream_weights: tuple[float, ...] | None) -> Tensor:
    weights = (labels.cells != EMPTY) * labels.weights[:, None]
    return weights if stream_weights is None else weights * weights.new_tensor(stream_weights)
