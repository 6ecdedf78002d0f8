"""The keys and values of a batch of sequences that are being decoded."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from speechlm.nn.attention import Attend, packed_attention
from speechlm.nn.transfer import on_device

GROWTH = 32


class KeyValueCache:
    """Each sequence has a slot. When some end or fork, only those that must move are copied."""

    def __init__(
        self, lengths: Sequence[int], device: torch.device, prefixes: Sequence[int] | None = None
    ) -> None:
        self.lengths = np.array(lengths)
        self._device, self._prefixes = device, prefixes
        self._moved = partial(on_device, device=device)
        self._slots = np.arange(len(lengths))
        self._contents = np.arange(len(lengths))  # Sequences of one number hold the same.
        self._layers: dict[Any, Tensor] = {}  # (2, slots, heads, capacity, head_size)

    def prefill(self, query_lengths: Sequence[int] | None = None) -> Attend:
        """For the packed prompts. With `query_lengths`, the keys are an encoder's."""
        lengths = self.lengths.tolist()
        attention = packed_attention(
            query_lengths or lengths, self._device, self._prefixes, lengths
        )
        owners = self._moved(self._slots.repeat(lengths))
        places = self._moved(np.concatenate([np.arange(length) for length in lengths]))
        capacity = max(lengths) + (0 if query_lengths else GROWTH)

        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
            _, heads, size = key.shape
            stored = self._layers[module] = key.new_zeros(2, len(lengths), heads, capacity, size)
            stored[0, owners, :, places], stored[1, owners, :, places] = key, value
            return attention(module, query, key, value, scale)

        return attend

    def extend(self) -> Attend:
        """For one more token of every sequence."""
        slots, places = self._moved(self._slots), self._moved(self.lengths)
        self.lengths, self._contents = self.lengths + 1, np.arange(len(self.lengths))
        longest, read = int(self.lengths.max()), self.read()

        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
            stored = self._layers[module]
            if stored.shape[3] < longest:
                room = (0, 0, 0, max(GROWTH, longest // 4))
                stored = self._layers[module] = pad(stored[:, : len(slots)], room)
            stored[0, slots, :, places], stored[1, slots, :, places] = key, value
            return read(module, query, key, value, scale)

        return attend

    def read(self) -> Attend:
        """For one query of every sequence, over the stored keys alone."""
        order = np.argsort(self._slots)
        count, longest = len(order), int(self.lengths.max())
        visible = self._moved(np.arange(longest) < self.lengths[order, None, None, None])
        by_slot, slots = self._moved(order), self._moved(self._slots)

        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
            keys, values = self._layers[module][:, :count, :, :longest]
            # The heads that share keys stand in for several queries.
            queries = query.index_select(0, by_slot).unflatten(1, (keys.shape[1], -1))
            output = scaled_dot_product_attention(queries, keys, values, visible, scale=scale)
            return output.flatten(1, 2).index_select(0, slots)

        return attend

    def select(self, sequences: np.ndarray) -> None:
        """Keep these sequences, in this order; one may be named several times."""
        count = len(sequences)
        if np.array_equal(sequences, np.arange(len(self.lengths))):
            return
        holders = defaultdict(list)
        for slot, content in zip(self._slots.tolist(), self._contents.tolist(), strict=True):
            if slot < count:
                holders[content].append(slot)
        sources, self._contents = self._slots[sequences], self._contents[sequences]
        self.lengths = self.lengths[sequences]
        self._slots = np.array([(holders[c] or [-1]).pop() for c in self._contents.tolist()])
        if (moved := self._slots < 0).any():
            self._slots[moved] = np.setdiff1d(np.arange(count), self._slots)
            source, target = self._moved(sources[moved]), self._moved(self._slots[moved])
            for module, stored in self._layers.items():
                if stored.shape[1] < count:
                    room = (0, 0, 0, 0, 0, 0, 0, count - stored.shape[1])
                    stored = self._layers[module] = pad(stored, room)
                stored.index_copy_(1, target, stored.index_select(1, source))
