"""Forced alignment: where each text token lies in the frames of a training example.

A hidden Markov model with a few states for each token, over the codes of the first stream. It
starts from the tokens' usual durations, and is trained by Viterbi's method.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

FRAMES_PER_STATE = 2
MOST_STATES = 8
ITERATIONS = 4
# A state's codes are drawn towards those of all speech as if by this many more frames.
PRIOR_FRAMES = 20
# In nats. It lets a token be said fast, but not be left out.
SKIP_COST = 2.0


class Reading(NamedTuple):
    """A text and its speech."""

    classes: np.ndarray
    codes: np.ndarray
    guess: np.ndarray
    """The frame at which each token starts by the usual durations, and last the end."""


@dataclass(frozen=True, eq=False)
class Aligner:
    scores: np.ndarray
    """(classes, states, codes) log-probabilities."""

    @classmethod
    def fit(cls, readings: Sequence[Reading], classes: int, codebook_size: int) -> "Aligner":
        codes = np.concatenate([one.codes for one in readings])
        duration = len(codes) / sum(len(one.classes) for one in readings)
        states = int(np.clip(duration // FRAMES_PER_STATE, 1, MOST_STATES))
        usual = (np.bincount(codes, minlength=codebook_size) + 1) / (len(codes) + codebook_size)

        def counted(paths: Sequence[np.ndarray]) -> "Aligner":
            counts = np.tile((PRIOR_FRAMES * usual).astype(np.float32), (classes, states, 1))
            for one, path in zip(readings, paths, strict=True):
                np.add.at(counts, (one.classes[path // states], path % states, one.codes), 1)
            # Rounded, so that the last bits of a machine's arithmetic change no example.
            return cls(np.log(counts / counts.sum(axis=-1, keepdims=True)).round(2))

        aligner = counted([(_guessed(one) * states).astype(np.intp) for one in readings])
        for _ in range(ITERATIONS):
            aligner = counted([aligner._path(one) for one in readings])
        return aligner

    def starts(self, reading: Reading) -> np.ndarray:
        """The frame at which each token starts, and last the end."""
        tokens = self._path(reading) // self.scores.shape[1]
        return np.searchsorted(tokens, np.arange(len(reading.classes) + 1))

    def _path(self, reading: Reading) -> np.ndarray:
        """Each frame's state, counted through the whole text."""
        tokens, states, guessed = len(reading.classes), self.scores.shape[1], _guessed(reading)
        last = tokens * states - 1
        scores = self.scores[reading.classes, :, reading.codes[:, None]].reshape(len(guessed), -1)
        # Where the codes tell nothing, the guess holds. It is less sure in a longer text.
        scores = (
            scores - 2 / tokens * ((np.arange(last + 1) + 0.5) / states - guessed[:, None]) ** 2
        )

        # A frame stays in its state, or moves on by one or two. Two columns lie before the first.
        best = np.full((len(scores), last + 3), -np.inf)
        best[0, 2] = scores[0, 0]
        skip = SKIP_COST if states > 1 else np.inf
        for before, now, score in zip(best, best[1:], scores[1:], strict=False):
            now[2:] = score + np.maximum(np.maximum(before[2:], before[1:-1]), before[:-2] - skip)
        if best[-1, -1] == -np.inf:  # Too few frames for so much text.
            return (guessed * states).astype(np.intp)
        path = [last]
        for before in best[-2::-1]:
            skipped, moved, stayed = before[path[-1] : path[-1] + 3].tolist()
            ways = [stayed, moved, skipped - skip]
            path.append(path[-1] - ways.index(max(ways)))
        return np.array(path[::-1])


def _guessed(reading: Reading) -> np.ndarray:
    """How many tokens have been said by the middle of each frame."""
    middles = np.arange(len(reading.codes)) + 0.5
    return np.interp(middles, reading.guess, np.arange(len(reading.guess)))
