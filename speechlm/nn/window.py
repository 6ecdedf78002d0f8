"""Attention to the last few positions only, in training and over an endless stream.

Scores fall with distance (ALiBi: Press et al., 2022), so nothing counts positions from the start.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from speechlm.nn.attention import Attend

# The heads' slopes halve this often, from about a half.
OCTAVES = 4


def _bias(distances: Tensor, visible: Tensor, query: Tensor) -> Tensor:
    """(..., heads, queries, keys), from two of (..., 1, queries, keys)."""
    heads = query.shape[1]
    slopes = 2 ** (-OCTAVES / heads * torch.arange(1, heads + 1, device=query.device))
    return torch.where(visible, -slopes[:, None, None] * distances, -torch.inf).to(query.dtype)


def windowed_attention(positions: Tensor, window: int) -> Attend:
    """For a packed row. It is cut into blocks, and each reads itself and the one before it."""
    spare = -len(positions) % window
    places = torch.arange(2 * window, device=positions.device)
    distances = places[window:, None] - places
    farthest = pad(positions, (0, spare)).clamp(max=window - 1).view(-1, 1, window, 1)
    visible = (distances >= 0) & (distances <= farthest)

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        queries = pad(query, (0, 0, 0, 0, 0, spare)).unflatten(0, (-1, window)).transpose(1, 2)
        blocks = (
            pad(rows, (0, 0, 0, 0, window, spare)).unflatten(0, (-1, window))
            for rows in (key, value)
        )
        keys, values = (torch.cat([one[:-1], one[1:]], dim=1).transpose(1, 2) for one in blocks)
        bias = _bias(distances, visible, query)
        output = scaled_dot_product_attention(queries, keys, values, bias, scale=scale)
        return output.transpose(1, 2).flatten(0, 1)[: len(query)]

    return attend


class WindowCache:
    """An `Attend` for streams that go in step: each call brings one more row of each."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._layers: dict[Any, Tensor] = {}  # (2, streams, heads, positions, head_size).
        self._bias: Tensor | None = None

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: Any
    ) -> Tensor:
        if self._bias is None:
            distances = torch.arange(self._window, device=query.device).flip(0)[None, None, None]
            self._bias = _bias(distances, distances >= 0, query)
        stored = torch.stack([key, value])[:, :, :, None]
        if module in self._layers:
            stored = torch.cat([self._layers[module], stored], dim=3)[:, :, :, -self._window :]
        self._layers[module] = keys, values = stored
        bias = self._bias
        if keys.shape[2] < self._window:  # A GPU's kernel needs the aligned address of a copy.
            bias = bias[..., -keys.shape[2] :].clone()
        queries = query[:, :, None]
        return scaled_dot_product_attention(queries, keys, values, bias, scale=scale)[:, :, 0]
