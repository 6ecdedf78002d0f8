"""Mixing blocks of samples down to mono, and resampling them."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import soxr


def mono_at_rates(
    blocks: Callable[[], Iterable[np.ndarray]],
    channel: int | None,
    rate: int,
    target_rates: Sequence[float],
) -> list[np.ndarray]:
    """One channel, or the mix, at each rate. Only the results are ever held whole."""
    resamplers = [None if to == rate else soxr.ResampleStream(rate, to, 1) for to in target_rates]
    results = [bytearray() for _ in target_rates]

    def add(mono: np.ndarray, *, last: bool = False) -> None:
        for result, resampler in zip(results, resamplers, strict=True):
            result += (resampler.resample_chunk(mono, last) if resampler else mono).data

    energies, energy_of_mix = np.zeros(1), 0.0
    for block in blocks():
        if channel is None and block.shape[1] > 1:
            mono = block.mean(axis=1)
            energies = energies + np.einsum("fc,fc->c", block, block)
            energy_of_mix += float(mono @ mono)
        else:
            mono = np.ascontiguousarray(block[:, channel or 0])
        add(mono)
    add(np.zeros(0, np.float32), last=True)
    # Channels wired in opposite phase cancel out; then the loudest one is all that is needed.
    if energy_of_mix < 0.05 * energies.max() / len(energies) ** 2:
        results.clear()
        return mono_at_rates(blocks, int(energies.argmax()), rate, target_rates)
    return [np.frombuffer(result, np.float32) for result in results]
