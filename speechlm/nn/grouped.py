"""Packed attention by torch's kernel for padded batches, which runs on any device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from speechlm.uploading import on_device

# A group of sequences is padded to its longest; these bound the waste and the number of groups.
GROUP_LENGTH_RATIO = 1.5
SHORTEST_GROUP = 16
# From this mean length on, a call for each sequence costs less than gathering and padding them.
LONG_ENOUGH_ALONE = 64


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
                visible = on_device(keys <= last[:, None, :, None], device)
            self._groups.append((len(group), is_causal, visible))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        split = self._queries.split(query), self._keys.split(key), self._keys.split(value)
        outputs = []
        for (count, is_causal, visible), *tensors in zip(self._groups, *split, strict=True):
            q, k, v = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in tensors)
            output = scaled_dot_product_attention(
                q, k, v, visible, is_causal=is_causal, scale=scale, enable_gqa=True
            )
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return self._queries.join(outputs)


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
        self._index = on_device(np.concatenate(gathers), device)
        self._inverse = on_device(inverse, device)
        self._in_order = np.array_equal(inverse, np.arange(filled))

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        return (rows if self._in_order else rows.index_select(0, self._index)).split(self._sizes)

    def join(self, groups: list[Tensor]) -> Tensor:
        rows = torch.cat(groups)
        return rows if self._in_order else rows.index_select(0, self._inverse)


@torch.library.custom_op("speechlm::grouped_attention", mutates_args=())
def grouped_attention(
    query: Tensor, key: Tensor, value: Tensor, sizes: Tensor, scale: float | None
) -> Tensor:
    """As one operator: the compiler would otherwise make a graph for each set of lengths.

    Args:
        sizes: The lengths, prefixes and key lengths, end to end and on the host.
    """
    return _kernel(sizes, query.device)(query, key, value, scale).contiguous()


@torch.library.custom_op("speechlm::grouped_attention_backward", mutates_args=())
def _gradients(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, sizes: Tensor, scale: float | None
) -> list[Tensor]:
    kernel = _kernel(sizes, query.device)
    backward = torch.func.vjp(lambda q, k, v: kernel(q, k, v, scale), query, key, value)[1]
    return [one.contiguous() for one in backward(gradient)]


def _kernel(sizes: Tensor, device: torch.device) -> GroupedAttention:
    lengths, prefixes, key_lengths = np.reshape(sizes.tolist(), (3, -1))
    return GroupedAttention(lengths, prefixes, key_lengths, device)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors)


def _backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(gradient, *context.saved_tensors, context.scale), None, None


grouped_attention.register_autograd(_backward, setup_context=_save)
grouped_attention.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[-1]))
_gradients.register_fake(lambda _, q, k, v, *__: [x.new_empty(x.shape) for x in (q, k, v)])
