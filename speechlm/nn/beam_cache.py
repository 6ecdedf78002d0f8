"""A cache for beams on a CPU, where reading and copying a prompt for each would take the time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from speechlm.nn.attention import Attend
from speechlm.nn.cache import KeyValueCache


class BeamCache:
    """In place of a `KeyValueCache`. All that fork from a prompt add their tokens to its one slot.

    Each sees only its own path through them, so a fork copies no keys.
    """

    def __init__(self) -> None:
        self._prompts = KeyValueCache(torch.device("cpu"))
        self.lengths = self._owners = np.empty(0, np.int64)
        self._paths = np.empty((0, 0), bool)

    @property
    def slots(self) -> np.ndarray:
        """A step's rows are in the order of the sequences."""
        return np.arange(len(self.lengths))

    def reserve(self, slots: int, positions: int) -> bool:
        """It grows as it fills: few searches come near their limit with every beam."""
        return False

    def add(self, lengths: Sequence[int], prefixes: Sequence[int] | None = None) -> Attend:
        first = len(self._prompts.slots)
        self._prompts.reserve(first + len(lengths), max(lengths))
        attend = self._prompts.add(lengths, prefixes)
        self._owners = np.append(self._owners, first + np.arange(len(lengths)))
        self.lengths, old = np.append(self.lengths, lengths), self._widened_paths()
        self._paths = np.vstack([old, np.arange(old.shape[1]) < np.array(lengths)[:, None]])
        return attend

    def select(self, sequences: np.ndarray) -> None:
        kept, self._owners = np.unique(self._owners[sequences], return_inverse=True)
        self._prompts.select(kept)
        self.lengths, self._paths = self.lengths[sequences], self._paths[sequences]

    def plan_step(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        askers, cells, _ = self._prompts.plan_read(self._owners)
        places, self._store = self._prompts.append(self._owners, cells % askers.shape[1])
        self._paths, self._readers = self._widened_paths(), (askers, cells)
        self._paths[self.slots, places] = True
        self.lengths = self.lengths + 1
        return self.slots, self.lengths - 1, self._paths[askers][:, None]

    def extend(self, places: Tensor, visible: Tensor) -> Attend:
        askers, cells = map(torch.from_numpy, self._readers)
        read = self._prompts.read(askers, cells, visible)

        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
            self._store(module, key, value)
            return read(module, query, key, value, scale)

        return attend

    def _widened_paths(self) -> np.ndarray:
        """As wide as the fullest slot."""
        paths = np.zeros((len(self._paths), self._prompts.lengths.max()), bool)
        paths[:, : self._paths.shape[1]] = self._paths[:, : paths.shape[1]]
        return paths
