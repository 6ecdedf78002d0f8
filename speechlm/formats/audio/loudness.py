"""Bringing a clip's speech to one level, however loud it was recorded."""

import numpy as np

NORMAL_RMS = 0.05  # -26 dB, which leaves room for the peaks of speech.
FRAME_SECONDS = 0.02
BANG_DB, LOUDEST_FRAMES = 12, 15
"""Speech stays within so much of its loudest frames, or of its loudest tenth if that is fewer."""


def at_normal_loudness(samples: np.ndarray, rate: int) -> np.ndarray:
    """A bang counts for no more than speech could, or it would leave the words faint."""
    starts = np.arange(0, len(samples), round(FRAME_SECONDS * rate))
    energies = np.add.reduceat(samples**2, starts, dtype=np.float64)
    if not len(loudest := np.sort(energies[energies > 0])[::-1]):
        return samples
    most = loudest[min(LOUDEST_FRAMES, len(loudest) // 10)] * 10 ** (BANG_DB / 10)
    return samples * (NORMAL_RMS / np.sqrt(np.minimum(energies, most).sum() / len(samples)))
