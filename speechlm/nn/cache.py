"""The keys and values of the sequences that are being decoded."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from speechlm.nn.attention import Attend, packed_attention
from speechlm.nn.cpu.attention import (
    EXPLICIT_UP_TO_KEYS,
    RAGGED_FROM_SEQUENCES,
    RaggedAttention,
    few_queries_attention,
)
from speechlm.uploading import on_device

# With `fixed_shapes`, attention reads at least this many positions.
FEWEST_POSITIONS = 64

# Takes a module, and its packed keys and values.
Store = Callable[[Any, Tensor, Tensor], None]


def rounded_up(count: int) -> int:
    """To the next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    unit = 1 << max(0, (count - 1).bit_length() - 2)
    return -(-count // unit) * unit


def _indexable(tensor: Tensor) -> Any:
    """NumPy, which has no bf16, copies whole rows where torch on a CPU copies each number."""
    if not tensor.is_cpu:
        return tensor
    return (tensor.view(torch.int16) if tensor.element_size() == 2 else tensor.detach()).numpy()


def _mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """An accelerator's attention adds it to the scores, and would convert it in every layer."""
    if visible.is_cpu:
        return visible
    return torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0)


class _Prompts:
    """An `Attend` that also stores the keys and values."""

    def __init__(
        self,
        store: Store,
        lengths: Sequence[int],
        prefixes: Sequence[int] | None,
        device: torch.device,
    ) -> None:
        self._store, self.lengths = store, lengths
        self._attention = packed_attention(lengths, device, prefixes)

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: Any
    ) -> Tensor:
        self._store(module, key, value)
        return self._attention(module, query, key, value, scale)

    def of_last_rows(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: Any
    ) -> Tensor:
        """With only the last query of each prompt, which sees all of its keys."""
        self._store(module, key, value)
        attention = packed_attention([1] * len(query), key.device, self.lengths, self.lengths)
        return attention(module, query, key, value, scale)


@dataclass(frozen=True)
class Extension:
    """An `Attend` for one more token of each slot, which shows a kernel where the cache lies."""

    attend: Attend
    layers: dict[Any, list[Tensor]]

    def __call__(self, *given: Any) -> Tensor:
        return self.attend(*given)


class KeyValueCache:
    """Each sequence has a slot, and the slots in use come first.

    A step has two halves. The host makes a plan of arrays; the attention reads nothing else, so a
    recorded graph can replay it. With `fixed_shapes`, plans come in only a few sizes.
    """

    def __init__(self, device: torch.device, fixed_shapes: bool = False) -> None:
        self._device, self._fixed_shapes = device, fixed_shapes
        self._moved = partial(on_device, device=device)
        self._size = 0, 0
        self._layers: dict[Any, list[Tensor]] = {}  # Two of (slots, heads, positions, head_size).
        self.lengths = self.slots = np.empty(0, np.int64)
        self._contents = self.slots  # Sequences of one number hold the same.
        self._shared = np.empty((0, 0), np.int64)
        """For two sequences, the positions from before they forked."""

    def reserve(self, slots: int, positions: int) -> bool:
        """For all that the sequences may come to. Returns whether the tensors were replaced."""
        slots, positions = max(slots, len(self.slots)), max(positions, self._longest())
        if slots <= self._size[0] and positions <= self._size[1]:
            return False
        if self._device.type == "cpu":  # A slot takes no memory there until it is used.
            slots = 4 ** math.ceil(math.log2(slots) / 2)
        needed = rounded_up(slots), rounded_up(max(positions, FEWEST_POSITIONS))
        larger = max(needed[0], self._size[0]), max(needed[1], self._size[1])
        self._size = larger if math.prod(larger) <= 4 * math.prod(needed) else needed
        for stored in self._layers.values():
            for number, old in enumerate(map(self._in_use, stored)):
                stored[number] = self._allocate(old)
                self._in_use(stored[number]).copy_(old)
        return True

    def add(self, lengths: Sequence[int], prefixes: Sequence[int] | None = None) -> Attend:
        """For the packed prompts of new sequences."""
        return _Prompts(self.store(lengths), lengths, prefixes, self._device)

    def store(self, lengths: Sequence[int]) -> Store:
        """For new sequences."""
        slots = len(self.slots) + np.arange(len(lengths))
        self._contents = np.append(self._contents, self._contents.max(initial=0) + 1 + slots)
        self.slots, self.lengths = np.append(self.slots, slots), np.append(self.lengths, lengths)
        self._shared = np.pad(self._shared, (0, len(lengths)))
        return self._storing(slots.repeat(lengths), np.concatenate(list(map(np.arange, lengths))))

    def append(self, owners: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, Store]:
        """For rows that are number `ranks[row]` of the new ones of a sequence; and their places."""
        places = self.lengths[owners] + ranks
        self.reserve(0, int(places.max()) + 1)
        self.lengths = self.lengths + np.bincount(owners, minlength=len(self.lengths))
        self._contents = self.slots
        return places, self._storing(self.slots[owners], places)

    def _storing(self, slots: np.ndarray, places: np.ndarray) -> Store:
        cells = self._cells(slots, places)

        def store(module: Any, key: Tensor, value: Tensor) -> None:
            if module not in self._layers:
                self._layers[module] = [self._allocate(key), self._allocate(value)]
            for stored, rows in zip(self._layers[module], (key, value), strict=True):
                _indexable(stored)[cells] = _indexable(rows)

        return store

    def select(self, sequences: np.ndarray) -> None:
        """Keep these, in this order; one may be named several times. Only a few are copied."""
        count = len(sequences)
        if count == len(self.slots) and (sequences == np.arange(count)).all():
            return
        holders = defaultdict(list)
        for slot, content in zip(self.slots.tolist(), self._contents.tolist(), strict=True):
            if slot < count:
                holders[content].append(slot)
        sources, self._contents = self.slots[sequences], self._contents[sequences]
        np.fill_diagonal(self._shared, self.lengths)
        with_slot = np.zeros((count, max(count, len(self.slots))), np.int64)
        with_slot[:, self.slots] = self._shared[sequences]
        self.lengths, self._shared = self.lengths[sequences], with_slot[:, sources]
        self.slots = np.array([(holders[c] or [-1]).pop() for c in self._contents.tolist()], int)
        if (moved := self.slots < 0).any():
            self.slots[moved] = sorted(set(range(count)) - set(self.slots.tolist()))
            # A beam mostly takes the slot of one that it forked from lately.
            places, kept = np.arange(self._longest()), with_slot[moved, self.slots[moved]]
            rows, places = np.nonzero(
                (places >= kept[:, None]) & (places < self.lengths[moved, None])
            )
            source, target = (self._cells(x[moved][rows], places) for x in (sources, self.slots))
            for stored in (_indexable(one) for pair in self._layers.values() for one in pair):
                stored[target] = stored[source]

    def plan_step(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For one more token of every sequence. By slot: its sequence, place and visible keys."""
        order, places = np.zeros((2, self._padded(len(self.slots))), np.int64)
        order[self.slots], places[self.slots] = np.arange(len(self.slots)), self.lengths
        self.lengths, self._contents = self.lengths + 1, self.slots
        return order, places, self._visible(places + 1)

    def extend(self, places: Tensor, visible: Tensor) -> Attend:
        """The rows are by slot."""
        slots = cache(lambda: torch.arange(len(places), device=self._device))
        is_plain = places.is_cpu and visible.shape[-1] <= EXPLICIT_UP_TO_KEYS
        is_ragged = is_plain and len(places) >= RAGGED_FROM_SEQUENCES
        ragged = cache(lambda *shape: RaggedAttention(places.numpy() + 1, *shape))
        mask = cache(partial(_mask, visible))

        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
            keys, values = self._layers[module]
            keys[slots(), :, places], values[slots(), :, places] = key, value
            if is_ragged and query.shape == key.shape and query.dtype == torch.float32:
                return ragged(*keys.shape[1:3])(query, keys, values, scale)
            # The heads that share keys stand in for several queries.
            queries = query.unflatten(1, (keys.shape[1], -1))
            return self._attend(module, queries, 0, mask(query.dtype), scale).flatten(1, 2)

        return Extension(attend, self._layers)

    def plan_read(self, owners: np.ndarray, first: int = 0) -> list[np.ndarray]:
        """For rows that each attend to the sequence `owners[row]`, in the slots from `first` on."""
        slots = self.slots[owners] - first
        order = np.argsort(slots, kind="stable")
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(order)) - np.searchsorted(slots[order], slots[order])
        count = len(self.slots) - first if first else self._padded(len(self.slots))
        askers = np.zeros((count, self._padded(int(ranks.max()) + 1)), np.int64)
        askers[slots, ranks] = np.arange(len(owners))
        lengths = np.ones(count, np.int64)
        lengths[slots] = self.lengths[owners]
        return [askers, slots * askers.shape[1] + ranks, self._visible(lengths)]

    def read(self, askers: Tensor, cells: Tensor, visible: Tensor, first: int = 0) -> Attend:
        """Over the stored keys alone. The rows of one sequence share one pass over them."""
        mask = cache(partial(_mask, visible))

        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
            queries = query.index_select(0, askers.flatten()).unflatten(0, askers.shape)
            queries, heads = queries.transpose(1, 2), self._layers[module][0].shape[1]
            seen = mask(query.dtype)
            if (sharing := query.shape[1] // heads) == 1:
                output = self._attend(module, queries, first, seen, scale)
            else:  # As in `extend`.
                rows = queries.reshape(len(askers), heads, -1, query.shape[-1])
                seen = seen.expand(-1, -1, askers.shape[1], -1).repeat(1, 1, sharing, 1)
                output = self._attend(module, rows, first, seen, scale).reshape(
                    *queries.shape[:3], -1
                )
            return output.transpose(1, 2).flatten(0, 1).index_select(0, cells)

        return attend

    def _attend(self, module: Any, rows: Tensor, first: int, visible: Tensor, scale: Any) -> Tensor:
        slots, longest = slice(first, first + len(visible)), visible.shape[-1]
        keys, values = (stored[slots, :, :longest] for stored in self._layers[module])
        if rows.is_cpu and rows.dtype == torch.float32 and longest <= EXPLICIT_UP_TO_KEYS:
            return few_queries_attention(rows, keys, values, visible, scale)
        return scaled_dot_product_attention(rows, keys, values, visible, scale=scale)

    def _cells(self, slots: np.ndarray, places: np.ndarray) -> tuple:
        """An index into what `_indexable` gives."""
        if self._device.type == "cpu":
            return slots, slice(None), places
        return self._moved(slots), slice(None), self._moved(places)

    def _visible(self, lengths: np.ndarray) -> np.ndarray:
        longest = int(lengths.max())
        longest = rounded_up(max(longest, FEWEST_POSITIONS)) if self._fixed_shapes else longest
        return np.arange(longest) < lengths[:, None, None, None]

    def _padded(self, count: int) -> int:
        return rounded_up(count) if self._fixed_shapes else count

    def _longest(self) -> int:
        return int(self.lengths.max(initial=0))

    def _in_use(self, stored: Tensor) -> Tensor:
        return stored[: len(self.slots), :, : self._longest()]

    def _allocate(self, like: Tensor) -> Tensor:
        shape = self._size[0], like.shape[1], self._size[1], like.shape[-1]
        if not like.is_cpu:
            return like.new_zeros(shape)
        # Unlike torch, NumPy leaves the zeroing to the kernel, and asks it for large pages.
        return torch.from_numpy(np.zeros(shape, f"i{like.element_size()}")).view(like.dtype)
