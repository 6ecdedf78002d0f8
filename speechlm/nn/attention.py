"""Attention over a packed row, plugged into the backbone through transformers' registry.

The backbone sees one row of tokens with no padding. An `Attend` object knows which sequence each
token belongs to.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from speechlm.nn.block_sparse import BlockSparseAttention
from speechlm.nn.cpu.attention import ExplicitAttention, two_way_attention
from speechlm.nn.cpu.linear import ONEDNN_IS_FASTER
from speechlm.nn.grouped import GroupedAttention, grouped_attention
from speechlm.nn.varlen import VarlenAttention

IMPLEMENTATION = "speechlm_packed"

# An accelerator takes the first that can run, and failing that, padded groups.
KERNELS: tuple[type, ...] = VarlenAttention, BlockSparseAttention
# Explicit scores win between these: below, the calls cost more; above, they outgrow the cache.
EXPLICIT_FROM_MEAN_LENGTH = 24
EXPLICIT_UP_TO_KEYS_PER_QUERY = 200
# For a shorter sequence, compiling oneDNN's kernels for its length would take what they save.
ONEDNN_FROM_LENGTH = 1000

# From the calling module, a query, a key, a value and the scale. All four tensors are
# (tokens, heads, head_size); keys may have fewer heads.
Attend = Callable[[Any, Tensor, Tensor, Tensor, float | None], Tensor]


def _forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise NotImplementedError("packed attention has neither soft caps nor sinks")
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return attend(module, q, k, v, options.get("scaling"))[None], None


AttentionInterface.register(IMPLEMENTATION, _forward)


def packed_attention(
    lengths: Sequence[int],
    device: torch.device,
    prefixes: Sequence[int] | None = None,
    key_lengths: Sequence[int] | None = None,
) -> "PackedAttention":
    """Within each sequence, a token sees the keys up to its own and those of the prefix.

    Args:
        prefixes: For each sequence, the keys that all its tokens see. None: causal throughout.
        key_lengths: If the keys are another row's, as in attending to an encoder.
    """
    sizes = np.array([lengths, prefixes or [0] * len(lengths), key_lengths or lengths])
    return PackedAttention(sizes, device, () if device.type == "cpu" else KERNELS)


class PackedAttention:
    """What a compiled layer reads of it is tensors, so that one graph serves all lengths."""

    def __init__(self, sizes: np.ndarray, device: torch.device, kernels: Sequence[type]) -> None:
        self._sizes, self._flat_sizes = sizes, torch.from_numpy(sizes.flatten())
        self._device, self._kernels = device, [kind(*sizes, device) for kind in kernels]

    def kernel(self, query: Tensor, key: Tensor, value: Tensor) -> Callable[..., Tensor] | None:
        """Of the accelerator's, the one that takes these."""
        for kernel in self._kernels:
            if kernel.runs(query, key, value):
                return kernel
        return None

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        if (kernel := self.kernel(query, key, value)) is not None:
            return kernel(query, key, value, scale)
        if torch.compiler.is_compiling():
            return grouped_attention(query, key, value, self._flat_sizes, scale)
        if self._uses_onednn and query.dtype == torch.float32 and query.shape == value.shape:
            return two_way_attention(self._sizes[0].tolist(), query, key, value, scale)
        return self._plain(query, key, value, scale)

    @cached_property
    def _uses_onednn(self) -> bool:
        is_decoding = self._device.type == "cpu" and torch.is_inference_mode_enabled()
        is_two_way = (self._sizes == self._sizes[0]).all()
        is_long = self._sizes.min() >= ONEDNN_FROM_LENGTH
        return bool(ONEDNN_IS_FASTER and is_decoding and is_two_way and is_long)

    @cached_property
    def _plain(self) -> Callable[..., Tensor]:
        queries, prefixes, keys = self._sizes
        if self._device.type != "cpu":
            return GroupedAttention(queries, prefixes, keys, self._device)
        is_middling = (
            queries.mean() >= EXPLICIT_FROM_MEAN_LENGTH
            and np.average(keys, weights=queries) <= EXPLICIT_UP_TO_KEYS_PER_QUERY
        )
        return (ExplicitAttention if is_middling else GroupedAttention)(queries, prefixes, keys)
