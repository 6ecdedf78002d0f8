"""Codebooks for the tokenizers that cluster frames."""

import warnings
from collections.abc import Iterable

import numpy as np

from speechlm.config.schema import BadSetting
from speechlm.threads import fit_threads

# The sample is bounded, whatever the corpus: this many numbers, or more if the clusters need it.
SAMPLE_VALUES = 20_000_000
FRAMES_PER_CLUSTER = 100


def sample_frames(utterances: Iterable[np.ndarray], clusters: int = 0) -> np.ndarray:
    """The (frames, features) of the first utterances, up to a fixed size."""
    taken, count = [], 0
    for frames in utterances:
        taken.append(frames)
        count += len(frames)
        if count >= max(SAMPLE_VALUES / frames.shape[1], FRAMES_PER_CLUSTER * clusters):
            break
    if not taken:
        raise BadSetting((), "has no readable training audio. Run stage 2 again to see why.")
    return np.concatenate(taken).astype(np.float32)


def fit_codebook(frames: np.ndarray, size: int) -> np.ndarray:
    fit_threads()
    from scipy.cluster.vq import kmeans2  # Slow to import, and no job of stage 4 needs it.

    if len(frames) < size:
        raise BadSetting(
            ("codebook_size",),
            f"is {size}, but the training audio has {len(frames)} frames; set it to that or less.",
        )
    start = frames[np.random.default_rng(0).choice(len(frames), size, replace=False)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        return kmeans2(frames, start, iter=20, minit="matrix", check_finite=False)[0]


def nearest(frames: np.ndarray, codebook: np.ndarray) -> np.ndarray:
    return np.argmin((codebook**2).sum(axis=1) - 2 * frames @ codebook.T, axis=1)
