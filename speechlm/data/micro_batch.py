"""The examples of one forward pass."""

from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from speechlm.data.packing import Packed, pack
from speechlm.data.plan import partition_step
from speechlm.sequence.builder import TokenSequence
from speechlm.sequence.vocabulary import Vocabulary


@dataclass(frozen=True)
class MicroBatch:
    packed: Packed
    datasets: Tensor
    """For each sequence, the number of its dataset."""
    weights: Tensor
    """For each sequence, the weight of its loss; 0 in a dummy."""
    ids: list[str]
    sequences: list[TokenSequence]
    costs: np.ndarray
    """What each sequence counts towards `micro_batch_tokens`."""

    @property
    def cost(self) -> int:
        return int(self.costs.sum())

    def pinned(self) -> "MicroBatch":
        """In memory that an accelerator reads by itself, while the host goes on."""
        return replace(self, packed=_pinned(self.packed), weights=self.weights.pin_memory())

    def split(self, most_tokens: int, vocabulary: Vocabulary) -> list["MicroBatch"]:
        """The same examples, with the same dropout."""
        if self.cost <= most_tokens or len(self.sequences) == 1:
            return [self]
        [parts] = partition_step(self.costs, 1, most_tokens)
        pieces = [self._select(members, vocabulary) for members in parts if members]
        return [piece.pinned() for piece in pieces] if self.weights.is_pinned() else pieces

    def _select(self, members: list[int], vocabulary: Vocabulary) -> "MicroBatch":
        sequences = [self.sequences[member] for member in members]
        packed = pack(sequences, vocabulary, [self.packed.seeds[member] for member in members])
        ids, index = [self.ids[member] for member in members], torch.tensor(members)
        return MicroBatch(
            packed, self.datasets[index], self.weights[index], ids, sequences, self.costs[members]
        )


def _pinned(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.pin_memory()
    if isinstance(value, dict):
        return {key: _pinned(item) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **_pinned(vars(value)))
    return value
