"""From hidden states to a few numbers for each target token, a chunk of logits at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import nll_loss
from torch.utils.checkpoint import checkpoint

from speechlm.sequence.delay import EMPTY

# In one chunk: 0.5 GB in fp32. Each chunk costs a pass over the gradient of the whole head.
MOST_LOGITS = 1 << 27
# Compiled in half precision, no copy in fp32 is made, so this many times as many take that memory.
LEAN_FACTOR = 4

Head = Callable[[Tensor], Sequence[Tensor]]
Penalty = Callable[[Tensor], Tensor | None]


def joined(parts: Sequence[Tensor]) -> Tensor:
    """A head's logits, in fp32."""
    return (parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=-1)).float()


def token_scores(
    parts: Sequence[Tensor], cells: Tensor, smoothing: float = 0.0, penalty: Penalty | None = None
) -> Tensor:
    """Compiled, it needs no copy of the logits in fp32.

    Args:
        parts: (rows, streams, classes) logits, in pieces along the last axis.
        cells: (rows, streams) labels. The scores of the empty ones mean nothing.

    Returns:
        (rows, streams, 3): the loss, with label smoothing and the penalty; the negative
        log-likelihood; whether the label is the likeliest.
    """
    logits = joined(parts)
    log_probs = logits.log_softmax(dim=-1)
    # Not `gather`, whose compiled backward pass would fill a tensor as large as the logits.
    nll = nll_loss(log_probs.flatten(0, 1), cells.flatten(), ignore_index=EMPTY, reduction="none")
    loss = nll = nll.view_as(cells)
    correct = nll.detach() <= -log_probs.detach().amax(dim=-1)
    if smoothing:
        loss = (1 - smoothing) * nll - smoothing / logits.shape[-1] * log_probs.sum(dim=-1)
    if penalty is not None and (terms := penalty(logits)) is not None:
        if terms.shape != nll.shape:
            raise ValueError(f"a penalty must be (rows, streams), not {tuple(terms.shape)}")
        loss = loss + terms
    return torch.stack([loss, nll.detach(), correct.float()], dim=-1)


def count_chunks(rows: int, logits_per_row: int, is_lean: bool = False) -> int:
    most = MOST_LOGITS * (LEAN_FACTOR if is_lean else 1)
    return max(1, -(-rows * logits_per_row // most))


def chunked_scores(
    head: Head,
    hidden: Tensor,
    cells: Tensor,
    chunks: int,
    score: Callable[..., Tensor] = token_scores,
    **options: Any,
) -> Tensor:
    """The backward pass computes each chunk's logits again, except those that it begins with."""

    def run(rows: Tensor, labels: Tensor) -> Tensor:
        # A compiled `score` would get graphs of its own for no row and for one.
        return (score if len(rows) > 1 else token_scores)(head(rows), labels, **options)

    *earlier, last = zip(hidden.tensor_split(chunks), cells.tensor_split(chunks), strict=True)
    return torch.cat([*(recomputed(run, *chunk) for chunk in earlier), run(*last)])


# ZeRO-3 has released the weights by the time their shapes would be compared.
recomputed = partial(
    checkpoint, use_reentrant=False, determinism_check="none", preserve_rng_state=False
)
