"""CTC on the positions of the input audio, mixed into the cross-entropy."""

import torch
from torch import Tensor
from torch.nn.functional import ctc_loss

from speechlm.data.packing import Transcripts
from speechlm.nn.loss import Sums
from speechlm.uploading import on_device

# The name of its head; no tokenizer can have this name.
CTC = "<ctc>"


def with_ctc(sums: Sums, logits: Tensor, transcripts: Transcripts) -> Sums:
    if not len(transcripts.owners):
        return sums._replace(loss=sums.loss + logits.sum())  # Empty, but it uses the head.
    counts = transcripts.row_counts
    # (longest, sequences): each one's rows, padded with its last.
    starts, places = counts.cumsum(0) - counts, torch.arange(int(counts.max()))[:, None]
    frames = starts + places.minimum(counts - 1)
    frames, classes, owners, tokens = (
        on_device(x, logits.device)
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
