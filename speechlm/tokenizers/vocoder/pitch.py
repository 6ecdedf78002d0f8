"""The pitch of speech, as a path through a grid of candidates."""

from itertools import pairwise

import numpy as np
from scipy import fft

from speechlm.tokenizers.mel import centred_frames

STEPS_PER_OCTAVE = 64
CANDIDATES = 60 * 2 ** (np.arange(3 * STEPS_PER_OCTAVE) / STEPS_PER_OCTAVE)
WINDOW_SECONDS = 0.05
# Higher harmonics are too blurred by the pitch's own movement to tell it.
TOP_HERTZ = 1500
# Of a jump by an octave, where a clearly voiced frame scores about 0.5.
OCTAVE_COST = 1.5

_STEPS = np.arange(len(CANDIDATES), dtype=np.float32)
_OCTAVES = np.abs(_STEPS[:, None] - _STEPS) / STEPS_PER_OCTAVE


def best_path(scores: np.ndarray, octave_cost: float, goes_on: bool = False) -> np.ndarray:
    """By Viterbi's method, a candidate for each row of the (frames, candidates) `scores`.

    If more rows are to come, it ends where the best paths to all candidates part.
    """
    costs, totals = octave_cost * _OCTAVES, scores.astype(np.float32)
    for before, now in pairwise(totals):
        now += (before - costs).max(axis=1) - before.max()
    ends = np.arange(len(CANDIDATES)) if goes_on else totals[-1].argmax()[None]
    path = [] if goes_on else [ends[0]]
    for before in totals[-2::-1]:
        if len(ends := np.unique((before - costs[ends]).argmax(axis=1))) == 1:
            path.append(ends[0])
    return np.array(path[::-1], np.intp)


def track(samples: np.ndarray, rate: int, hop: int) -> tuple[np.ndarray, np.ndarray]:
    """For each hop, a candidate and how well it fits. Unvoiced frames keep their neighbours'."""
    size = max(hop, round(WINDOW_SECONDS * rate))
    hertz = fft.rfftfreq(2 * size, 1 / rate)
    hertz = hertz[hertz < TOP_HERTZ, None]
    spectra = fft.rfft(centred_frames(samples, size, hop) * np.hanning(size), 2 * size)
    roots = np.abs(spectra[:, : len(hertz)]) ** 0.5
    # A comb that rewards harmonics and punishes the gaps between them, as in SWIPE.
    harmonic = hertz / CANDIDATES
    taper = (harmonic > 0.25) * (hertz + 50) ** -0.5 * np.cos(np.pi / 2 * hertz / TOP_HERTZ) ** 0.5
    combs = np.cos(2 * np.pi * harmonic) * taper
    combs -= taper * combs.sum(axis=0) / taper.sum(axis=0)
    norms = np.linalg.norm(roots, axis=1, keepdims=True)
    scores = roots @ (combs / np.linalg.norm(combs, axis=0)) / (norms + 0.1 * norms.max() + 1e-9)
    path = best_path(scores, OCTAVE_COST)
    return path, scores[np.arange(len(path)), path].clip(min=0).astype(np.float32)


def pulses(path: np.ndarray, rate: int, hop: int) -> np.ndarray:
    """All harmonics of that pitch up to half the rate, with the power of unit white noise."""
    moments = (np.arange(len(path) * hop) + 0.5) / hop - 0.5
    hertz = np.interp(moments, np.arange(len(path)), CANDIDATES[path])
    half = np.pi * (np.cumsum(hertz / rate) % 1).clip(1e-9, 1 - 1e-9)
    count = rate / 2 // hertz
    summed = np.sin((2 * count + 1) * half) / np.sin(half) - 1
    return (summed / np.sqrt(2 * count)).astype(np.float32)
