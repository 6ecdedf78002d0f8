"""Whisper's inference in fp32, with fewer products and passes over memory than transformers'."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from speechlm.nn.attention import Attend
from speechlm.nn.cpu.linear import CpuLinear, packed, padded_rows, product

# With more, a search with beams loses more in its steps than `EncodedAudio` saves before them.
MOST_HEADS = 8


def feed_forward(layer: Any, rows: Tensor) -> None:
    """Adds the block's output to the (frames, width) rows."""
    expand, is_gelu = layer.fc1, layer.self_attn.config.activation_function == "gelu"
    if is_gelu and type(expand) is CpuLinear:
        normed = padded_rows(layer.final_layer_norm(rows))
        inner = product(normed, expand.decoding_weight, expand.bias, gelu=True)
    else:
        inner = layer.activation_fn(expand(layer.final_layer_norm(rows)))
    rows += layer.fc2(inner)[: len(rows)]


class EncodedAudio:
    """Cross-attention to the encoder's output itself, with no keys or values.

    q(xK)' is (qK')x', and a weighted mean of xV is that of x, times V. So the few queries are
    projected instead of the 1,500 frames, and all layers read the same memory.
    """

    def __init__(self, heads: int) -> None:
        self._heads = heads
        self._windows: list[tuple[Tensor, Tensor]] = []

    @staticmethod
    def supports(attention: Any) -> bool:
        """Not under an adapter, whose weight is not all that it multiplies by."""
        is_plain = all(isinstance(one, nn.Linear) for one in (attention.k_proj, attention.v_proj))
        return is_plain and attention.num_heads <= MOST_HEADS

    def __len__(self) -> int:
        return len(self._windows)

    def add(self, audio: Tensor, lengths: Sequence[int]) -> bool:
        for frames in audio[0].split(list(lengths)):
            self._windows.append((packed(frames), packed(frames.T)))
        return False

    def select(self, windows: np.ndarray) -> None:
        self._windows = [self._windows[number] for number in windows]

    def attention(self, owners: np.ndarray) -> Attend:
        return self.read(*map(torch.from_numpy, self.plan(owners, len(owners))))

    def plan(self, owners: np.ndarray, rows: int) -> list[np.ndarray]:
        return [np.argsort(owners, kind="stable"), np.bincount(owners, minlength=len(self))]

    def read(self, order: Tensor, counts: Tensor) -> Attend:
        sizes, back = (self._heads * counts).tolist(), order.argsort()

        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
            by_head = self._heads, query.shape[-1], -1
            wide = query.index_select(0, order).transpose(0, 1) @ module.k_proj.weight.view(by_head)
            asking = wide.transpose(0, 1).flatten(0, 1).mul(scale).split(sizes)
            means = [
                product(product(own, frames).softmax(-1), transposed)
                for own, (frames, transposed) in zip(asking, self._windows, strict=True)
                if len(own)
            ]
            wide = torch.cat(means).unflatten(0, (-1, self._heads)).transpose(0, 1)
            bias, weight = module.v_proj.bias, module.v_proj.weight.view(by_head)
            narrow = torch.baddbmm(bias.view(self._heads, 1, -1), wide, weight.mT)
            return narrow.transpose(0, 1).index_select(0, back)

        return attend
