"""Packed attention by FlexAttention, over only the blocks that a sequence touches."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from speechlm.nn.compiling import compiled
from speechlm.uploading import on_device

logger = logging.getLogger(__name__)

BLOCK = 128
SMALLEST_HEAD = 16  # The kernels refuse less.
# The others above 128 take tiles that outgrow a GPU's shared memory.
HEAD_SIZES = (*range(1, 129), 256)

_RUNS: dict[tuple, bool] = {}


class BlockSparseAttention:
    """Each query sees one run of keys, so the host lists the blocks without forming a mask."""

    def __init__(
        self,
        lengths: np.ndarray,
        prefixes: np.ndarray,
        key_lengths: np.ndarray,
        device: torch.device,
    ) -> None:
        places = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
        first = (key_lengths.cumsum() - key_lengths).repeat(lengths)
        seen = np.maximum(places + 1, prefixes.repeat(lengths))
        last = first + np.minimum(seen, key_lengths.repeat(lengths)) - 1
        self.mask = _block_mask(first, last, int(key_lengths.sum()), device)

    def runs(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        """The kernel needs a C compiler. Outside a compiled layer, each use is tried once."""
        if query.shape[-1] not in HEAD_SIZES:
            return False
        if torch.compiler.is_compiling():
            return True
        rows = query, key, value
        use = query.dtype, *((x.shape[1:], x.requires_grad) for x in rows)
        if use not in _RUNS:
            _RUNS[use] = self._passes_trial(*rows)
        return _RUNS[use]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        kernel = _attend if torch.compiler.is_compiling() else _compiled_attend()
        return kernel(query, key, value, self.mask, scale or query.shape[-1] ** -0.5)

    def _passes_trial(self, *rows: Tensor) -> bool:
        # The backward kernel is built on its first call. Recomputation must not see this one.
        query, key, value = (x.detach().requires_grad_(x.requires_grad) for x in rows)
        try:
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda kept: kept):
                if (output := self(query, key, value, None)).requires_grad:
                    output.backward(torch.zeros_like(output))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The compiler and Triton share no narrower class.
            cause = str(error).strip().partition("\n")[0]
            logger.info(f"FlexAttention cannot run here, so attention is padded: {cause}")
            return False
        return True


def _block_mask(first: np.ndarray, last: np.ndarray, keys: int, device: torch.device) -> BlockMask:
    """For queries that each see the keys from their `first` to their `last`."""
    first, last = (np.pad(x, (0, _whole_blocks(len(x)) - len(x)), "edge") for x in (first, last))
    lows, highs = first.reshape(-1, BLOCK), last.reshape(-1, BLOCK)
    starts = np.arange(0, _whole_blocks(keys), BLOCK)
    ends = starts + BLOCK - 1
    touched = (lows.min(1, keepdims=True) <= ends) & (highs.max(1, keepdims=True) >= starts)
    # In these, every query sees every key, and the kernel applies no mask.
    full = (lows.max(1, keepdims=True) <= starts) & (highs.min(1, keepdims=True) >= ends)
    partial = touched & ~full
    # By queries for the forward pass, and by keys for the backward one.
    lists = [x for chosen in (partial, full, partial.T, full.T) for x in _listed(chosen, device)]
    low, high = (on_device(x.astype(np.int32), device) for x in (first, last))

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= low[query]) & (key <= high[query])

    arguments: Any = (len(first), len(starts) * BLOCK), *lists, (BLOCK, BLOCK), is_visible
    return BlockMask(*arguments)


def _listed(chosen: np.ndarray, device: torch.device) -> list[Tensor]:
    """How many blocks each row has, and their numbers. All heads share them."""
    lists = chosen.sum(axis=1), np.argsort(~chosen, axis=1, kind="stable")
    return [on_device(x.astype(np.int32, order="C").reshape(1, 1, *x.shape), device) for x in lists]


def _whole_blocks(rows: int) -> int:
    """Never one block, nor no padding: the compiler would make other graphs for those."""
    return max(2, rows // BLOCK + 1) * BLOCK


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float) -> Tensor:
    """The kernel is given whole blocks, so it checks no bounds. Only their number varies."""
    query_blocks, key_blocks = mask.kv_indices.shape[-2:]
    q, k, v = _padded(query, query_blocks), _padded(key, key_blocks), _padded(value, key_blocks)
    output: Any = flex_attention(q, k, v, block_mask=mask, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)[: len(query), :, : value.shape[-1]]


@cache
def _compiled_attend() -> Callable[..., Tensor]:
    return compiled(_attend)


def _padded(rows: Tensor, blocks: int) -> Tensor:
    """(1, heads, tokens, head_size)."""
    for axis in (1, 2):
        torch._dynamo.mark_static(rows, axis)
    wider, longer = max(0, SMALLEST_HEAD - rows.shape[-1]), blocks * BLOCK - len(rows)
    return pad(rows[None], (0, wider, 0, 0, 0, longer)).transpose(1, 2)
