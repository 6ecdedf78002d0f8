"""For `train.init_from`: another model's embeddings and heads, in a vocabulary that has grown."""

import torch
from torch import Tensor

from speechlm.nn.network import Weights
from speechlm.sequence.vocabulary import PACE_STATES, PACE_TEXT_BLOCKS, PHASES, Vocabulary


def copy_vocabulary(
    was: Vocabulary, now: Vocabulary, kept: set[str], old: Weights, new: Weights
) -> None:
    for block in was.blocks.keys() & now.blocks.keys():
        kind, _, name = block.partition(":")
        if was.blocks[block] and (kind != "tokens" or name in kept):
            # A pretrained backbone embeds its own text. Only the end has a row here, the last.
            rows = old["embedding.weight"][was.blocks[block].start : was.blocks[block].stop]
            own = new["embedding.weight"][now.blocks[block].start : now.blocks[block].stop]
            if block == PACE_STATES:
                _copy_by_class(was, now, *(x.unflatten(0, (-1, PHASES)) for x in (rows, own)))
            elif block in PACE_TEXT_BLOCKS:
                _copy_by_class(was, now, rows, own)
            else:
                _copy_tokens(rows, own, now.spaces[name].streams if kind == "tokens" else 1)
    for name in kept:
        is_alike = was.has_level_head(name) == now.has_level_head(name)
        if (head := f"heads.{name}_head.weight") in old and head in new and is_alike:
            _copy_head(old[head], new[head], now.spaces[name].streams)
    if "text" in kept:
        for name in {"ctc_head.weight", "ctc_head.bias"} & old.keys() & new.keys():
            if len(old[name]) == was.ctc_classes[-1] + 1:  # A streaming model's is for marks.
                _copy_by_class(was, now, old[name], new[name])


def _copy_head(old: Tensor, new: Tensor, streams: int) -> None:
    """A new token starts with the mean of the scores, and so is never the likeliest."""
    new.unflatten(0, (streams, -1))[:] = old.unflatten(0, (streams, -1)).mean(dim=1, keepdim=True)
    _copy_tokens(old, new, streams)


def _copy_tokens(old: Tensor, new: Tensor, streams: int) -> None:
    """In each stream, new tokens come after the old ones, and the end comes last."""
    old, new = (rows.unflatten(0, (streams, -1)) for rows in (old, new))
    new[:, : old.shape[1] - 1], new[:, -1] = old[:, :-1], old[:, -1]


def _copy_by_class(was: Vocabulary, now: Vocabulary, old: Tensor, new: Tensor) -> None:
    before = torch.from_numpy(was.ctc_classes)
    after = torch.from_numpy(now.ctc_classes)
    after = torch.cat([after[: len(before) - 1], after[-1:]])  # The blank is last.
    new[:] = old.mean(dim=0)
    for old_class, new_class in torch.stack([before, after], dim=1).unique(dim=0).tolist():
        new[new_class] = old[old_class]
