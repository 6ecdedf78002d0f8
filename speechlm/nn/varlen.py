"""Packed attention by FlashAttention's kernel for sequences of any lengths."""

import inspect
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from speechlm.uploading import on_device

# torch 2.11 shares keys among heads without being asked, and has no such argument.
_SHARING = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
# The backward kernels of some GPUs lack the sizes between 192 and 256.
HEAD_SIZES = (*range(8, 193, 8), 256)


@cache
def has_flash_attention(device: torch.device) -> bool:
    """Older GPUs lack it, and so do some builds of torch."""
    rows = torch.zeros(2, 1, 64, dtype=torch.float16, device=device)
    starts = on_device(np.array([0, 2], np.int32), device)
    try:
        varlen_attn(rows, rows, rows, starts, starts, 2, 2)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True


class VarlenAttention:
    """It needs no compiler, but has no mask for a prefix."""

    def __init__(
        self,
        lengths: np.ndarray,
        prefixes: np.ndarray,
        key_lengths: np.ndarray,
        device: torch.device,
    ) -> None:
        is_causal = not prefixes.any() and np.array_equal(lengths, key_lengths)
        has_mask = is_causal or bool((prefixes >= key_lengths).all())
        self._is_possible = has_mask and has_flash_attention(device)
        self._window = (-1, 0) if is_causal else (-1, -1)
        self._starts = [
            on_device(np.cumsum([0, *x], dtype=np.int32), device) for x in (lengths, key_lengths)
        ]
        # An upper bound will do, and the compiler would make a graph of its own for 1.
        self._longest = [max(2, int(x.max())) for x in (lengths, key_lengths)]

    def runs(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        is_half = query.dtype in (torch.bfloat16, torch.float16)
        is_alike = query.dtype == key.dtype == value.dtype and query.shape[-1] == value.shape[-1]
        return self._is_possible and is_half and is_alike and query.shape[-1] in HEAD_SIZES

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        rows = [x.contiguous() for x in (query, key, value)]
        arguments: Any = *rows, *self._starts, *self._longest
        output: Any = varlen_attn(*arguments, scale=scale, window_size=self._window, **_SHARING)  # type: ignore[arg-type]
        return output
