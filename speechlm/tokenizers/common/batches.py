"""Running a network on clips of like length together."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from speechlm.threads import fit_threads

# The audio in one batch, with its padding. A longer clip goes alone.
ACCELERATOR_SECONDS = 120
CPU_SECONDS = 8
# Of the batch's longest clip. It bounds the work that is spent on padding.
SHORTEST_SHARE = 0.75


def in_batches(
    run: Callable[[list[Any]], Iterable[np.ndarray]],
    clips: Sequence[Any],
    seconds: Sequence[float],
    device: Any,
    padded_from_seconds: float = 0,
) -> list[np.ndarray]:
    """What `run` gives for each clip, in their order.

    Args:
        run: Gets a batch, with its longest clip first.
        padded_from_seconds: A shorter clip shares a batch only with clips of its own length.
    """
    most = CPU_SECONDS if device.type == "cpu" else ACCELERATOR_SECONDS
    waiting = sorted(range(len(clips)), key=seconds.__getitem__)
    results: dict[int, np.ndarray] = {}
    while waiting:
        batch = [waiting.pop()]
        longest = seconds[batch[0]]
        shortest = min(longest, max(padded_from_seconds, SHORTEST_SHARE * longest))
        while waiting and seconds[waiting[-1]] >= shortest and (len(batch) + 1) * longest <= most:
            batch.append(waiting.pop())
        fit_threads()
        results.update(zip(batch, run([clips[number] for number in batch]), strict=True))
    return [results[number] for number in range(len(clips))]
