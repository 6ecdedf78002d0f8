"""Attention as plain matrix products, one sequence at a time.

While a sequence's scores fit in a CPU's cache, keeping them for the backward pass is faster than
torch's fused kernel, which computes them again.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from speechlm.nn.cpu.linear import product

# So many queries' scores stay near the cores.
QUERIES_AT_ONCE = 250
# Weights that add up to less than this can multiply any values without overflowing.
LARGEST_SUM = 2.0**100
# Beyond this, a decoding step waits for memory under either kernel.
EXPLICIT_UP_TO_KEYS = 512
# For fewer sequences, listing their keys costs more than reading their padding.
RAGGED_FROM_SEQUENCES = 16


def few_queries_attention(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float | None
) -> Tensor:
    """For a decoding step, in which the fused kernel spends most of its time setting up."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = torch.add(torch.where(visible, 0.0, -torch.inf), query @ key.mT, alpha=scale)
    return scores.softmax(-1) @ value


class RaggedAttention:
    """For a step with one query a head. Unlike a batched product, it reads no padding.

    Each head's keys are a bag of a cache's rows. The kernels of `embedding_bag` give their weighted
    sum and, as the gradient of those weights, their products with a query.
    """

    def __init__(self, lengths: np.ndarray, heads: int, capacity: int) -> None:
        sizes = lengths.repeat(heads)
        starts, bags = sizes.cumsum() - sizes, np.arange(len(sizes)).repeat(sizes)
        places, longest = np.arange(len(bags)) - starts.repeat(sizes), sizes.max()
        self._scores = torch.full((len(sizes), longest), -torch.inf)
        arrays = starts, bags, bags * capacity + places, bags * longest + places
        self._starts, self._bags, self._rows, self._cells = map(torch.from_numpy, arrays)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """The keys and values are whole (slots, heads, capacity, head_size) caches."""
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        keys, values, rows, starts = (
            keys.flatten(0, 2),
            values.flatten(0, 2),
            self._rows,
            self._starts,
        )
        scores = torch.ops.aten._embedding_bag_per_sample_weights_backward(
            (query * scale).flatten(0, 1), keys, rows, starts, self._bags, 0
        )
        self._scores.view(-1).scatter_(0, self._cells, scores)
        weights = self._scores.softmax(-1).view(-1).index_select(0, self._cells)
        output = embedding_bag(rows, values, starts, mode="sum", per_sample_weights=weights)
        return output.unflatten(0, query.shape[:2])


def two_way_attention(
    lengths: list[int], query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> Tensor:
    """For long sequences in inference, where oneDNN is faster than the fused kernel's MKL.

    Centred keys leave the softmax as it is, and make each row's mean score 0, so its weights
    cannot all underflow. Unless they overflow, no pass has to find and subtract the largest.
    """
    output = torch.empty_like(value, memory_format=torch.contiguous_format)
    scale = (query.shape[-1] ** -0.5 if scale is None else scale) * math.log2(math.e)
    for sequence in zip(*(x.split(lengths) for x in (query, key, value, output)), strict=True):
        means = sequence[1].mean(0, keepdim=True)
        for q, k, v, out, mean in zip(*(x.unbind(1) for x in (*sequence, means)), strict=True):
            q, k, v = q * scale, k - mean, v.contiguous().T
            for some, into in zip(*(x.split(QUERIES_AT_ONCE) for x in (q, out)), strict=True):
                weights = product(some, k).exp2_()
                if (sums := weights.sum(1, keepdim=True)).max().item() > LARGEST_SUM:
                    scores = product(some, k)
                    weights = scores.sub_(scores.amax(1, keepdim=True)).exp2_()
                    sums = weights.sum(1, keepdim=True)
                torch.div(product(weights, v), sums, out=into)
    return output


class ExplicitAttention:
    def __init__(self, lengths: np.ndarray, prefixes: np.ndarray, key_lengths: np.ndarray) -> None:
        self._masks = []
        for queries, prefix, keys in zip(lengths, prefixes, key_lengths, strict=True):
            mask = torch.full((queries, keys), -torch.inf).triu_(1)
            mask[:, :prefix] = 0
            self._masks.append(mask)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if (sharing := query.shape[1] // key.shape[1]) > 1:
            key, value = (x.repeat_interleave(sharing, dim=1) for x in (key, value))
        # Scores in half precision would be too coarse.
        precise = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (query, key, value))
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        return _Attend.apply(*precise, self._masks, scale).to(query.dtype)


def _by_sequence(masks: list[Tensor], axis: int, *rows: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """(heads, tokens, head_size) views. Queries lie along a mask's axis 0, and keys along 1."""
    lengths = [mask.shape[axis] for mask in masks]
    return zip(*(x.transpose(0, 1).split(lengths, dim=1) for x in rows), strict=True)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, masks: list[Tensor], scale: float
    ) -> Tensor:
        output, weights = query.new_empty(*query.shape[:2], value.shape[-1]), []
        sides = _by_sequence(masks, 0, query, output), _by_sequence(masks, 1, key, value)
        for mask, (q, out), (k, v) in zip(masks, *sides, strict=True):
            weights.append(torch.baddbmm(mask.to(q.dtype), q, k.mT, alpha=scale).softmax(-1))
            out.copy_(torch.bmm(weights[-1], v))
        context.save_for_backward(query, key, value, *weights)
        context.masks, context.scale = masks, scale
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, *weights = context.saved_tensors
        of_query, of_key, of_value = map(torch.empty_like, (query, key, value))
        sides = (
            _by_sequence(context.masks, 0, query, of_query, gradient),
            _by_sequence(context.masks, 1, key, of_key, value, of_value),
        )
        for weight, (q, of_q, given), (k, of_k, v, of_v) in zip(weights, *sides, strict=True):
            of_v.copy_(torch.bmm(weight.mT, given))
            of_weight = torch.bmm(given, v.mT)
            of_scores = torch.ops.aten._softmax_backward_data(of_weight, weight, -1, weight.dtype)
            torch.mul(torch.bmm(of_scores, k), context.scale, out=of_q)
            torch.mul(torch.bmm(of_scores.mT, q), context.scale, out=of_k)
        return of_query, of_key, of_value, None, None
