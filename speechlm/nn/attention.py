"""Attention over a packed row, plugged into the backbone through transformers' registry.

The backbone sees one row of tokens with no padding. An `Attend` object knows which sequence each
token belongs to.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from speechlm.nn.block_sparse import BlockSparseAttention
from speechlm.nn.cpu.attention import ExplicitAttention

IMPLEMENTATION = "speechlm_packed"

# A group of sequences is padded to its longest; these bound the waste and the number of groups.
GROUP_LENGTH_RATIO = 1.5
SHORTEST_GROUP = 16
# From this mean length on, a call for each sequence costs less than gathering and padding them.
LONG_ENOUGH_ALONE = 64
# Explicit scores win between these: below, the calls cost more; above, they outgrow the cache.
EXPLICIT_FROM_MEAN_LENGTH = 24
EXPLICIT_UP_TO_KEYS_PER_QUERY = 200


class Attend(Protocol):
    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        """All four tensors are (tokens, heads, head_size); keys may have fewer heads."""


@torch.compiler.disable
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
) -> Attend:
    """Within each sequence, a token sees the keys up to its own and those of the prefix.

    Args:
        prefixes: For each sequence, the keys that all its tokens see. None: causal throughout.
        key_lengths: If the keys are another row's, as in attending to an encoder.
    """
    given = lengths, [0] * len(lengths) if prefixes is None else prefixes, key_lengths or lengths
    queries, visible, keys = map(np.array, given)
    if device.type != "cpu":
        return AcceleratorAttention(queries, visible, keys, device)
    is_middling = (
        queries.mean() >= EXPLICIT_FROM_MEAN_LENGTH
        and np.average(keys, weights=queries) <= EXPLICIT_UP_TO_KEYS_PER_QUERY
    )
    return (ExplicitAttention if is_middling else GroupedAttention)(queries, visible, keys)


class AcceleratorAttention:
    """Block-sparse where that kernel runs, and in groups where it does not."""

    def __init__(
        self,
        lengths: np.ndarray,
        prefixes: np.ndarray,
        key_lengths: np.ndarray,
        device: torch.device,
    ) -> None:
        self._sparse = BlockSparseAttention(lengths, prefixes, key_lengths)
        self._grouped = cache(partial(GroupedAttention, lengths, prefixes, key_lengths, device))

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        kernel = self._sparse if self._sparse.runs(query, key, value, scale) else self._grouped()
        return kernel(module, query, key, value, scale)


class _Group(NamedTuple):
    size: int
    is_causal: bool
    visible: Tensor | None


class GroupedAttention:
    """Short sequences of like length make one padded batch, and long ones run alone."""

    def __init__(
        self,
        lengths: np.ndarray,
        prefixes: np.ndarray,
        key_lengths: np.ndarray,
        device: torch.device | None = None,
    ) -> None:
        members = _groups(lengths, key_lengths)
        self._queries, self._keys = (_Gather(x, members, device) for x in (lengths, key_lengths))
        self._groups = []
        for group in members:
            is_causal, visible = not prefixes[group].any(), None
            keys = np.arange(key_lengths[group].max())
            if not is_causal and (prefixes[group] < len(keys)).any():
                last = np.maximum(np.arange(lengths[group].max()), prefixes[group, None] - 1)
                last = np.minimum(last, key_lengths[group, None] - 1)
                if (prefixes[group] == key_lengths[group]).all():
                    last = last[:, :1]
                visible = _tensor(keys <= last[:, None, :, None], device)
            self._groups.append(_Group(len(group), is_causal, visible))

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        split = self._queries.split(query), self._keys.split(key), self._keys.split(value)
        outputs = []
        for (count, is_causal, visible), *tensors in zip(self._groups, *split, strict=True):
            q, k, v = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in tensors)
            output = scaled_dot_product_attention(
                q, k, v, visible, is_causal=is_causal, scale=scale, enable_gqa=True
            )
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return self._queries.join(outputs)


def _tensor(array: np.ndarray, device: torch.device | None) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def _groups(lengths: np.ndarray, key_lengths: np.ndarray) -> list[np.ndarray]:
    if lengths.mean() >= LONG_ENOUGH_ALONE:
        return list(np.arange(len(lengths))[:, None])
    remaining, groups = np.argsort(-key_lengths, kind="stable"), []
    while len(remaining):
        longest = key_lengths[remaining[0]]
        alike = key_lengths[remaining] * GROUP_LENGTH_RATIO >= longest
        alike |= longest <= SHORTEST_GROUP
        groups.append(remaining[alike])
        remaining = remaining[~alike]
    return groups


class _Gather:
    """From a packed row to padded groups. Padding repeats a sequence's last token."""

    def __init__(
        self, lengths: np.ndarray, groups: list[np.ndarray], device: torch.device | None
    ) -> None:
        starts, inverse = lengths.cumsum() - lengths, np.empty(lengths.sum(), np.int64)
        gathers, filled = [], 0
        for group in groups:
            places = np.arange(lengths[group].max())
            gather = starts[group, None] + np.minimum(places, lengths[group, None] - 1)
            real = places < lengths[group, None]
            inverse[gather[real]] = filled + np.flatnonzero(real)
            filled += gather.size
            gathers.append(gather.ravel())
        self._sizes = [len(gather) for gather in gathers]
        self._index = _tensor(np.concatenate(gathers), device)
        self._inverse = _tensor(inverse, device)
        self._in_order = np.array_equal(inverse, np.arange(filled))

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        return (rows if self._in_order else rows.index_select(0, self._index)).split(self._sizes)

    def join(self, groups: list[Tensor]) -> Tensor:
        rows = torch.cat(groups)
        return rows if self._in_order else rows.index_select(0, self._inverse)
