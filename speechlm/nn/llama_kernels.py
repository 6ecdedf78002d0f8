"""Triton kernels for a Llama's decoding step, which reading the weights and the cache bounds."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Chosen on an H100. What a program of `project` holds in its registers, for one row and for more.
WEIGHT_BYTES = 8192, 32_768
# What a program of `attend` reads at a time.
KEY_BYTES = 16_384
# Fewer would leave most of a GPU idle, so the keys of each head are then shared out.
FEWEST_PROGRAMS, SPLITS = 128, 16
# `tl.dot` takes no smaller matrix.
SMALLEST_SIDE = 16


def project(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: Any = None,
    gated: bool = False,
    onto: Tensor | None = None,
) -> Tensor:
    """A linear layer, for a few contiguous rows.

    Args:
        norm: An RMS norm that the rows go through first.
        gated: The SiLU of the outputs' first half multiplies the second.
        onto: The result is added to this, in place.
    """
    outputs, width = len(weight) // (1 + gated), rows.shape[1]
    result = rows.new_empty(len(rows), outputs) if onto is None else onto
    columns = triton.next_power_of_2(width)
    line_bytes = (1 + gated) * columns * weight.element_size()
    block_bytes = WEIGHT_BYTES[len(rows) > 1]
    lines = max(1, block_bytes // line_bytes)
    _project[(len(rows) * triton.cdiv(outputs, lines),)](
        *(rows, weight, bias, *_parts_of(norm), result, len(rows)),
        *(width, outputs, columns, lines, gated, onto is not None),
        num_warps=min(32, 8 * max(1, line_bytes // block_bytes)),
    )
    return result


def attend(
    projected: Tensor, rotary: Any, own: Any, places: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """For one new token of each slot: rotates, stores its key and value, and attends.

    Args:
        projected: (slots, heads x head_size): the queries, then the keys, then the values.
        rotary: Each slot's cosines and sines.
        own: The attention's module.
        keys: The cache's (slots, heads, positions, head_size), as are `values`.
    """
    _, heads, positions, size = keys.shape
    sharing = projected.shape[1] // (heads * size) - 2
    result = projected.new_empty(len(projected), sharing * heads * size)
    query_norm, epsilon = _parts_of(getattr(own, "q_norm", None))
    key_norm, _ = _parts_of(getattr(own, "k_norm", None))
    rows, columns = (max(SMALLEST_SIDE, triton.next_power_of_2(n)) for n in (sharing, size))
    span = min(128, max(SMALLEST_SIDE, KEY_BYTES // (columns * keys.element_size())))
    splits = SPLITS if len(projected) * heads < FEWEST_PROGRAMS else 1
    count, parts, weights = len(projected) * heads * sharing, result, None
    if splits > 1:
        parts = keys.new_empty(count, splits, size, dtype=torch.float32)
        weights = parts.new_empty(count, splits)
    _attend[len(projected), heads, splits](
        *(projected, *rotary, query_norm, key_norm, epsilon, own.scaling, places, keys, values),
        *(parts, weights, positions, heads, sharing, size, rows, columns, span, splits),
        num_stages=2,
    )
    if splits > 1:
        _merge[(count,)](parts, weights, result, size, columns, splits)
    return result


def _parts_of(norm: Any) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, norm.variance_epsilon)


@triton.jit
def _project(
    rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LINES: tl.constexpr,
    GATED: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    # Neighbours read the same weights, so that all but one find them in the cache.
    row, block = tl.program_id(0) % count, tl.program_id(0) // count
    lines, columns = block * LINES + tl.arange(0, LINES), tl.arange(0, COLUMNS)[None, :]
    is_line, is_column = lines < OUTPUTS, columns < WIDTH
    cells, is_cell = weight + lines[:, None] * WIDTH + columns, is_line[:, None] & is_column
    first = tl.load(cells, is_cell, 0.0, eviction_policy="evict_first")
    if GATED:
        second = tl.load(cells + OUTPUTS * WIDTH, is_cell, 0.0, eviction_policy="evict_first")

    inputs, scale = tl.load(rows + row * WIDTH + columns, is_column, 0.0).to(tl.float32), 1.0
    targets = result + row * OUTPUTS + lines
    if ADDS:
        before = tl.load(targets, is_line)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(inputs * inputs, 1) / WIDTH + epsilon)
        inputs *= tl.load(norm + columns, is_column, 0.0)
    sums = tl.sum(first * inputs, 1) * scale
    if bias is not None:
        sums += tl.load(bias + lines, is_line)
    if GATED:
        ups = tl.sum(second * inputs, 1) * scale
        if bias is not None:
            ups += tl.load(bias + OUTPUTS + lines, is_line)
        sums *= tl.sigmoid(sums) * ups
    if ADDS:
        sums += before
    tl.store(targets, sums, is_line)


@triton.jit
def _rotated(
    heads: tl.tensor,
    is_cell: tl.tensor,
    columns: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    partners = (columns + SIZE // 2) % SIZE
    own = tl.load(heads + columns, is_cell, 0.0).to(tl.float32)
    other = tl.load(heads + partners, is_cell, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + epsilon)
        own *= scale * tl.load(norm + columns, columns < SIZE, 0.0)
        other *= scale * tl.load(norm + partners)
    return (own * cos + tl.where(columns < SIZE // 2, -other, other) * sin).to(
        heads.dtype.element_ty
    )


@triton.jit(do_not_specialize=["positions"])
def _attend(
    projected: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    places: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    result: tl.tensor,
    weights: tl.tensor,
    positions: tl.tensor,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    slot, head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    sharers, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    is_column = columns < SIZE
    is_query, queries = (sharers < SHARING) & is_column, (head * SHARING + sharers) * SIZE
    place = tl.load(places + slot).to(tl.int32)
    cos = tl.load(cosines + slot * SIZE + columns, is_column, 0.0)
    sin = tl.load(sines + slot * SIZE + columns, is_column, 0.0)
    projected += slot * (SHARING + 2) * HEADS * SIZE
    query = _rotated(projected + queries, is_query, columns, cos, sin, query_norm, epsilon, SIZE)
    projected += (SHARING * HEADS + head) * SIZE
    key = _rotated(projected, is_column, columns, cos, sin, key_norm, epsilon, SIZE)
    value = tl.load(projected + HEADS * SIZE + columns, is_column, 0.0)
    stored = (slot * HEADS + head) * positions * SIZE + columns
    tl.store(keys + stored + place * SIZE, key, is_column & (split == 0))
    tl.store(values + stored + place * SIZE, value, is_column & (split == 0))

    # A running softmax. It starts with the new token, of which each split has an equal share.
    most = tl.sum(query.to(tl.float32) * key, 1) * scale
    total = tl.full([ROWS], 1 / SPLITS, tl.float32)
    sums = total[:, None] * value
    for start in range(split * SPAN, place, SPLITS * SPAN):
        earlier = start + tl.arange(0, SPAN)
        cells, is_cell = stored + earlier[:, None] * SIZE, (earlier[:, None] < place) & is_column
        old_keys = tl.load(keys + cells, is_cell, 0.0)
        old_values = tl.load(values + cells, is_cell, 0.0)
        scores = tl.dot(query, tl.trans(old_keys), input_precision="ieee") * scale
        scores = tl.where(earlier[None, :] < place, scores, float("-inf"))
        higher = tl.maximum(most, tl.max(scores, 1))
        shares, fading = tl.exp(scores - higher[:, None]), tl.exp(most - higher)
        most, total = higher, total * fading + tl.sum(shares, 1)
        shares = shares.to(old_values.dtype)
        sums = tl.dot(shares, old_values, sums * fading[:, None], input_precision="ieee")
    parts = ((slot * HEADS + head) * SHARING + sharers) * SPLITS + split
    tl.store(result + parts * SIZE + columns, sums / total[:, None], is_query)
    if SPLITS > 1:
        tl.store(weights + parts, (most + tl.log(total))[:, None], sharers < SHARING)


@triton.jit
def _merge(
    parts: tl.tensor,
    weights: tl.tensor,
    result: tl.tensor,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """The mean of a query's parts, by the logarithms of their weights."""
    own, columns = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS)[:, None], tl.arange(0, COLUMNS)
    rows = tl.load(parts + own * SIZE + columns[None, :], columns[None, :] < SIZE)
    logarithms = tl.load(weights + own)
    shares = tl.exp(logarithms - tl.max(logarithms))
    mean = tl.sum(rows * shares, 0) / tl.sum(shares)
    tl.store(result + tl.program_id(0) * SIZE + columns, mean, columns < SIZE)
