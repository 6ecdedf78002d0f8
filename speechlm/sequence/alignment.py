"""Forced alignment: where each text token lies in the frames of a training example.

A hidden Markov model with a few states for each token, and one for the pauses that may lie around
it. The states are Gaussians that share a covariance. It starts from the tokens' usual durations,
and is trained by Viterbi's method.

Features and weights are rounded, so that the last bits of a machine's arithmetic change no example.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

FRAMES_PER_STATE = 2
MOST_STATES = 8  # Stored weights depend on it.
ITERATIONS = 8
COMPONENTS, SILENCE_COMPONENTS = 24, 4
# A state's mean is drawn towards that of all speech as if by this many more frames.
PRIOR_FRAMES = 5
# Frames are far from independent, so their scores overstate what they tell.
ACOUSTIC_SCALE = 0.5
# In nats. It lets a token be said fast, but not be left out.
SKIP_COST = 2.0


class Reading(NamedTuple):
    """A text and its speech."""

    classes: np.ndarray
    tokens: np.ndarray
    """(frames, streams)."""
    guess: np.ndarray
    """The frame at which each token starts by the usual durations, and last the end."""


@dataclass(frozen=True, eq=False)
class Aligner:
    states: int
    """Of each token."""
    table: np.ndarray
    """(streams, codes, components). A frame's features are the sum of its codes' rows."""
    weights: np.ndarray
    """(states of all classes and last the pause, features and last a bias)."""

    @classmethod
    def fit(cls, readings: Sequence[Reading], classes: int, vectors: np.ndarray) -> "Aligner":
        """`vectors` are (streams, codes, any size), and alike for codes that sound alike."""
        tokens = np.concatenate([one.tokens for one in readings])
        duration = len(tokens) / sum(len(one.classes) for one in readings)
        states = int(np.clip(duration // FRAMES_PER_STATE, 1, MOST_STATES))
        table = _principal_components(vectors, tokens)
        features = np.concatenate([_features(table, one.tokens) for one in readings])
        aligner = cls(states, table, np.zeros((classes * states + 1, 0)))
        ends = np.cumsum([len(one.tokens) for one in readings])
        silences = np.split(_like_the_edges(features, ends), ends[:-1])
        paths = list(map(aligner._guessed_path, readings, silences))
        for iteration in range(ITERATIONS):
            if iteration:
                paths = [aligner._path(one) for one in readings]
            chains = (aligner._chain(one)[path] for one, path in zip(readings, paths, strict=True))
            weights = _discriminants(features, np.concatenate([*chains]), len(aligner.weights))
            aligner = cls(states, table, weights)
        return aligner

    def bounds(self, reading: Reading) -> np.ndarray:
        """(tokens, states + 1): the frame at which each state starts, and last the token's end."""
        places = np.arange(len(reading.classes) * (self.states + 1)) + 1
        return np.searchsorted(self._path(reading), places).reshape(-1, self.states + 1)

    def _chain(self, reading: Reading) -> np.ndarray:
        """The rows of `weights` in the order of the text: a pause, a token, a pause and so on."""
        rows = np.full((len(reading.classes), self.states + 1), pause := len(self.weights) - 1)
        rows[:, 1:] = reading.classes[:, None] * self.states + np.arange(self.states)
        return np.append(rows, pause)

    def _guessed_path(self, reading: Reading, is_silent: np.ndarray) -> np.ndarray:
        """The text is spread over the other frames. A silent one gets the first pause."""
        moments = _guessed(reading, int((~is_silent).sum()))
        tokens, states = np.divmod((moments * self.states).astype(np.intp), self.states)
        path = np.zeros(len(is_silent), np.intp)
        path[~is_silent] = tokens * (self.states + 1) + 1 + states
        return path

    def _path(self, reading: Reading) -> np.ndarray:
        """Each frame's place in the chain."""
        chain, guessed = self._chain(reading), _guessed(reading, len(reading.tokens))
        weights, places = self.weights[chain], np.arange(len(chain))
        scores = _features(self.table, reading.tokens) @ weights[:, :-1].T + weights[:, -1]
        # Where the sound tells nothing, the guess holds. It is less sure in a longer text.
        scores -= 2 / len(reading.classes) * (places / (self.states + 1) - guessed[:, None]) ** 2

        # A frame stays in its state, or moves on by one or two. Two columns lie before the first.
        best = np.full((len(scores), len(chain) + 2), -np.inf)
        best[0, 2:4] = scores[0, :2]
        skips_pause = places % (self.states + 1) == 1
        skips = np.where(skips_pause, 0, SKIP_COST if self.states > 1 else np.inf)
        for before, now, score in zip(best, best[1:], scores[1:], strict=False):
            now[2:] = score + np.maximum(np.maximum(before[2:], before[1:-1]), before[:-2] - skips)
        if best[-1, -2:].max() == -np.inf:  # Too few frames for so much text.
            return self._guessed_path(reading, np.zeros(len(scores), bool))
        path = [len(chain) - 2 + int(best[-1, -2:].argmax())]
        for before in best[-2::-1]:
            skipped, moved, stayed = before[path[-1] : path[-1] + 3].tolist()
            ways = [stayed, moved, skipped - skips[path[-1]]]
            path.append(path[-1] - ways.index(max(ways)))
        return np.array(path[::-1])


def neighbour_vectors(readings: Sequence[Reading], codebook_size: int) -> np.ndarray:
    """For a tokenizer that has none: each code of the first stream, by the codes around it."""
    codes = np.concatenate([one.tokens[:, 0] for one in readings])
    counts = np.zeros((codebook_size, min(codebook_size, 512)))
    for shift in (-1, 0, 1):
        np.add.at(counts, (codes, np.roll(codes, shift) % counts.shape[1]), 1)
    return np.sqrt(counts / counts.sum(axis=1, keepdims=True).clip(min=1))[None]


def _summed(table: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    return table[np.arange(len(table)), tokens[:, : len(table)]].sum(axis=1)


def _principal_components(vectors: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    sample = _summed(vectors, tokens[:: 1 + len(tokens) // 10_000])
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(sample.T)))
    return (vectors @ axes[:, -COMPONENTS:] * 200 / np.sqrt(variances[-1] + 1e-12)).round()


def _features(table: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """With their slopes, and without the clip's mean, which is mostly its voice and microphone."""
    frames = _summed(table, tokens)
    around = np.concatenate([frames[:1], frames, frames[-1:]])
    return np.hstack([frames - frames.mean(axis=0).round(), around[2:] - around[:-2]])


def _discriminants(features: np.ndarray, states: np.ndarray, count: int) -> np.ndarray:
    sums = np.stack([np.bincount(states, column, count) for column in features.T], axis=1)
    means = sums / (np.bincount(states, minlength=count)[:, None] + PRIOR_FRAMES)
    rest = features - means[states]
    covariance = rest.T @ rest / len(rest) + np.eye(features.shape[1])
    slopes = np.linalg.solve(covariance, means.T).T * ACOUSTIC_SCALE
    weights = np.column_stack([slopes, -(slopes * means).sum(axis=1) / 2])
    return (weights * 2**14).round() / 2**14


def _like_the_edges(features: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Which frames sound as clips begin and end, since those are the likeliest to be silent."""
    is_edge = np.zeros(len(features), np.intp)
    is_edge[ends - 1] = is_edge[ends[:-1]] = 1
    # The strongest components alone, such as loudness and tilt.
    levels = features[:, : features.shape[1] // 2][:, -SILENCE_COMPONENTS:]
    rest, edge = _discriminants(levels, is_edge, 2)
    return levels @ (edge - rest)[:-1] > (rest - edge)[-1]


def _guessed(reading: Reading, frames: int) -> np.ndarray:
    """How many tokens have been said by the middle of each of that many frames."""
    middles = (np.arange(frames) + 0.5) * reading.guess[-1] / max(frames, 1)
    return np.interp(middles, reading.guess, np.arange(len(reading.guess)))
