"""Joint CTC and attention decoding (Watanabe et al., 2017), as a predictor like any other."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from speechlm.generate.search import NextToken

# Stands for log 0, and keeps differences of scores finite.
FLOOR = -600.0


class CtcPrefixes:
    """For each prefix and frame, the log-probability that the frames so far spell it."""

    def __init__(self, log_probs: Sequence[np.ndarray]) -> None:
        """Each is (frames, classes), with the blank last."""
        frames = max(map(len, log_probs))
        self._log_probs = np.full((len(log_probs), frames, log_probs[0].shape[1]), FLOOR)
        self._log_probs[:, :, -1] = 0  # Beyond its end, an utterance is blank.
        for padded, own in zip(self._log_probs, log_probs, strict=True):
            padded[: len(own)] = np.maximum(own, FLOOR)
        self._probs = np.exp(self._log_probs)
        self._owners, self._last = np.arange(len(log_probs)), np.full(len(log_probs), -1)
        # Column t is after t frames: ending in a blank, or in the prefix's last class.
        self._blank = _cumulative(self._log_probs[:, :, -1])
        self._sounding = np.full_like(self._blank, -np.inf)

    def scores(self) -> np.ndarray:
        """(prefixes, classes): that the transcript goes on with each class; last, that it ends."""
        either = np.logaddexp(self._blank, self._sounding)
        peak = np.maximum(either.max(axis=1, keepdims=True), -1e30)
        sums = np.empty((len(either), self._probs.shape[2]))
        for owner in np.unique(self._owners):
            mine = self._owners == owner
            sums[mine] = np.exp(either[mine, :-1] - peak[mine]) @ self._probs[owner]
        # A class can follow itself only across a blank.
        repeats = np.exp(self._blank[:, :-1] - peak) * self._probs[self._owners, :, self._last]
        sums[np.arange(len(sums)), self._last] = repeats.sum(axis=1)
        sums[:, -1:] = np.exp(either[:, -1:] - peak)
        return peak + np.log(np.maximum(sums, np.exp(FLOOR)))

    def advance(self, parents: np.ndarray, classes: np.ndarray) -> None:
        blank, sounding = self._blank[parents], self._sounding[parents]
        repeats = (classes == self._last[parents])[:, None]
        ready = np.where(repeats, blank, np.logaddexp(blank, sounding))
        self._owners, self._last = self._owners[parents], classes
        self._sounding = _stay(ready, self._log_probs[self._owners, :, classes])
        self._blank = _stay(self._sounding, self._log_probs[self._owners, :, -1])


def _cumulative(log_probs: np.ndarray) -> np.ndarray:
    return np.pad(log_probs.cumsum(axis=1), ((0, 0), (1, 0)))


def _stay(entering: np.ndarray, log_probs: np.ndarray) -> np.ndarray:
    """Solves x[t + 1] = log_probs[t] + logaddexp(x[t], entering[t]) for all frames at once."""
    sums = _cumulative(log_probs)
    later = sums[:, 1:] + np.logaddexp.accumulate((entering - sums)[:, :-1], axis=1)
    return np.pad(later, ((0, 0), (1, 0)), constant_values=-np.inf)


class JointPredictor:
    def __init__(
        self, attention: NextToken, prefixes: CtcPrefixes, classes: np.ndarray, weight: float
    ) -> None:
        self._attention, self._prefixes = attention, prefixes
        self._classes, self._weight = classes, weight
        self.end, self.delays = attention.end, attention.delays
        self._scores, self._so_far = prefixes.scores(), np.zeros(1)

    def log_probs(self) -> Tensor:
        attention = self._attention.log_probs()
        gains = np.minimum(self._scores - self._so_far[:, None], 0).astype(np.float32)
        ctc = torch.from_numpy(gains[:, None, self._classes]).to(attention.device)
        joint = (1 - self._weight) * attention + self._weight * ctc
        return joint.masked_fill(attention.isinf(), -torch.inf)

    def advance(self, parents: np.ndarray, cells: np.ndarray) -> None:
        self._attention.advance(parents, cells)
        classes = self._classes[cells[:, 0]]
        self._so_far = self._scores[parents, classes]
        self._prefixes.advance(parents, classes)
        self._scores = self._prefixes.scores()
