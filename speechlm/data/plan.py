"""Which examples make up each step, and how a step is cut up for the hardware.

The first is a pure function of the data, the seed and `tokens_per_step`; only the second knows
about ranks and memory.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_EXAMPLES_AT_ONCE = 1 << 16


class Examples(NamedTuple):
    """Parallel arrays, one element an example."""

    datasets: np.ndarray
    indices: np.ndarray
    draws: np.ndarray
    """The place in the epoch, which tells the repeats of an example apart."""
    lengths: np.ndarray


class StepPlan:
    """Every epoch has the same number of steps, so a step number is all the state there is."""

    def __init__(
        self,
        lengths: Sequence[np.ndarray],
        weights: Sequence[float],
        tokens_per_step: int,
        seed: int,
    ) -> None:
        self._lengths, self._seed = lengths, seed
        sizes = [len(dataset) for dataset in lengths]
        self._firsts = np.concatenate([[0], np.cumsum(sizes)])
        self._draws = [
            math.ceil(round(weight * size, 6)) for weight, size in zip(weights, sizes, strict=True)
        ]
        tokens = sum(
            int(dataset.sum(dtype=np.int64)) * draws // len(dataset)
            for dataset, draws in zip(lengths, self._draws, strict=True)
            if draws
        )
        self.steps_per_epoch = min(-(-tokens // tokens_per_step), sum(self._draws))

    def epoch(self, epoch: int, shuffle: bool) -> "EpochPlan":
        generator = np.random.default_rng([self._seed, epoch if shuffle else 0])
        dtype = np.int32 if self._firsts[-1] < 2**31 else np.int64
        # Lengths are shuffled along, since looking them up afterwards misses the cache each time.
        drawn, filled = np.empty(sum(self._draws), [("order", dtype), ("length", np.int32)]), 0
        for first, dataset, draws in zip(self._firsts, self._lengths, self._draws, strict=False):
            passes, rest = divmod(draws, max(len(dataset), 1))
            whole, part = np.split(drawn[filled : filled + draws], [draws - rest])
            for start in range(0, len(dataset), _EXAMPLES_AT_ONCE):
                stop = min(start + _EXAMPLES_AT_ONCE, len(dataset))
                block = whole.reshape(passes, len(dataset))[:, start:stop]
                block["order"] = np.arange(first + start, first + stop, dtype=dtype)
                block["length"] = dataset[start:stop]
            chosen = generator.choice(len(dataset), rest, replace=False)
            part["order"], part["length"] = first + chosen, dataset[chosen]
            filled += draws
        if shuffle:
            generator.shuffle(drawn)
        order, lengths = drawn["order"], drawn["length"]
        return EpochPlan(order, lengths, _cut(lengths, self.steps_per_epoch), self._firsts)


class EpochPlan(NamedTuple):
    order: np.ndarray
    lengths: np.ndarray
    bounds: np.ndarray
    firsts: np.ndarray

    def step(self, number: int) -> Examples:
        draws = np.arange(self.bounds[number], self.bounds[number + 1])
        datasets = np.searchsorted(self.firsts, self.order[draws], side="right") - 1
        return Examples(
            datasets, self.order[draws] - self.firsts[datasets], draws, self.lengths[draws]
        )


def _cut(lengths: np.ndarray, steps: int) -> np.ndarray:
    """steps + 1 bounds that share the tokens evenly and leave no step empty."""
    numbers = np.arange(steps + 1)
    quotient, remainder = divmod(int(lengths.sum(dtype=np.int64)), steps)
    shares = numbers * quotient + numbers * remainder // steps
    # Each bound counts the examples that end within its share. A running total of them all would
    # be the largest array that a rank holds.
    bounds, done, total = np.full(steps + 1, len(lengths)), 0, 0
    for start in range(0, len(lengths), _EXAMPLES_AT_ONCE):
        ends = total + lengths[start : start + _EXAMPLES_AT_ONCE].cumsum(dtype=np.int64)
        total = ends[-1]
        inside = slice(done, int(np.searchsorted(shares, total)))
        bounds[inside] = start + np.searchsorted(ends, shares[inside], side="right")
        done = inside.stop
    # Bounds that rise strictly are those whose lead over their own number never falls.
    lead = np.maximum.accumulate(bounds - numbers).clip(max=len(lengths) - steps)
    return lead + numbers


def partition_step(
    lengths: np.ndarray, ranks: int, micro_batch_tokens: int
) -> list[list[list[int]]]:
    """For each rank, the same number of micro-batches: positions in `lengths`, longest first.

    None holds more than `micro_batch_tokens`, except a longer example alone. Some may be empty.
    """
    sizes = np.minimum(lengths, micro_batch_tokens).tolist()
    longest_first = np.argsort(-lengths, kind="stable").tolist()
    rounds = max(1, -(-sum(sizes) // (ranks * micro_batch_tokens)))
    while True:
        batches: list[list[int]] = [[] for _ in range(ranks * rounds)]
        loads = [(0, batch) for batch in range(len(batches))]
        for example in longest_first:
            load, batch = loads[0]
            if load + sizes[example] > micro_batch_tokens:
                break
            batches[batch].append(example)
            heapq.heapreplace(loads, (load + sizes[example], batch))
        else:
            # Ranks wait for each other in every round, so a round gets batches of like size.
            by_load = [batches[batch] for _, batch in sorted(loads, key=lambda b: (-b[0], b[1]))]
            return [by_load[rank::ranks] for rank in range(ranks)]
        rounds += max(1, rounds // 20)
