"""Packed attention for accelerators: FlexAttention over only the blocks that a sequence touches."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

logger = logging.getLogger(__name__)

BLOCK = 128
SMALLEST_HEAD = 16  # The kernels refuse less.
# Each use has a graph of its own: training or not, one block or more, an encoder's keys or its own.
# Past torch's limit of 8, attention would run uncompiled, over a dense mask.
MOST_GRAPHS = 64

_RUNS: dict[tuple, bool] = {}


@cache
def _kernel(device_type: str) -> Callable[..., Any]:
    if device_type == "cpu":
        return flex_attention
    compiled = torch.compile(flex_attention, dynamic=True)
    return torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS)(compiled)


class BlockSparseAttention:
    """Each query sees one run of keys, so the host lists the blocks without forming a mask."""

    def __init__(self, lengths: np.ndarray, prefixes: np.ndarray, key_lengths: np.ndarray) -> None:
        places = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
        first = (key_lengths.cumsum() - key_lengths).repeat(lengths)
        seen = np.maximum(places + 1, prefixes.repeat(lengths))
        last = first + np.minimum(seen, key_lengths.repeat(lengths)) - 1
        self._shape = len(first), int(key_lengths.sum())
        self._first, self._last = (np.pad(x, (0, -len(x) % BLOCK), "edge") for x in (first, last))
        self._mask: BlockMask | None = None

    def block_mask(self, device: torch.device) -> BlockMask:
        if self._mask is None:
            lowest = self._first.reshape(-1, BLOCK).min(axis=1) // BLOCK
            counts = self._last.reshape(-1, BLOCK).max(axis=1) // BLOCK + 1 - lowest
            key_blocks = -(-self._shape[1] // BLOCK)
            indices = (lowest[:, None] + np.arange(key_blocks)) % key_blocks
            first, last, counts, indices = (
                torch.from_numpy(array.astype(np.int32)).to(device, non_blocking=True)
                for array in (self._first, self._last, counts, indices)
            )
            self._mask = BlockMask.from_kv_blocks(
                counts[None, None],
                indices[None, None],
                BLOCK_SIZE=BLOCK,
                mask_mod=lambda batch, head, q, k: (k >= first[q]) & (k <= last[q]),
                seq_lengths=self._shape,
            )
        return self._mask

    def runs(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> bool:
        """Tried once for each use: the kernel needs a C compiler, and heads that fit the device."""
        rows = query, key, value
        use = query.dtype, len(query) < BLOCK, *((x.shape[1:], x.requires_grad) for x in rows)
        if use not in _RUNS:
            # The backward kernel is built on its first call. Recomputation must not see this one.
            q, k, v = (x.detach().requires_grad_(x.requires_grad) for x in rows)
            try:
                with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda kept: kept):
                    if (output := self(None, q, k, v, scale)).requires_grad:
                        output.backward(torch.zeros_like(output))
                _RUNS[use] = True
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # The compiler and Triton share no narrower class.
                cause = str(error).strip().partition("\n")[0]
                logger.info(f"FlexAttention cannot run here, so attention is padded: {cause}")
                _RUNS[use] = False
        return _RUNS[use]

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        tensors = (_widened(tensor).transpose(0, 1)[None] for tensor in (query, key, value))
        mask = self.block_mask(query.device)
        output = _kernel(query.device.type)(*tensors, block_mask=mask, scale=scale, enable_gqa=True)
        return output[0, ..., : value.shape[-1]].transpose(0, 1)


def _widened(heads: Tensor) -> Tensor:
    missing = SMALLEST_HEAD - heads.shape[-1]
    return pad(heads, (0, missing)) if missing > 0 else heads
