"""CTC's prefix scores, for joint CTC and attention decoding (Watanabe et al., 2017)."""

import numpy as np

# Stands for log 0, and keeps differences of scores finite.
FLOOR = -600.0


class CtcPrefixes:
    """For each prefix and frame of one utterance, the log-probability that the frames spell it."""

    def __init__(self, log_probs: np.ndarray, classes: np.ndarray) -> None:
        """`log_probs` is (frames, classes), with the blank last; `classes` has each token's."""
        floored = np.maximum(log_probs, FLOOR, dtype=np.float64)
        self._probs, self._classes = np.exp(floored), classes
        self._sums = np.zeros((floored.shape[1], len(floored) + 1))
        np.cumsum(floored.T, axis=1, out=self._sums[:, 1:])
        # Column t is after t frames: ending in a blank, or in anything.
        self._blank = self._either = self._sums[-1:]
        self._last, self._so_far = np.full(1, -1), np.zeros(1)
        self.scores = self._next_scores()
        """(prefixes, classes): that the transcript goes on with each class; last, that it ends."""

    def log_probs(self) -> np.ndarray:
        gains = np.minimum(self.scores - self._so_far[:, None], 0)
        return gains.astype(np.float32)[:, self._classes]

    def advance(self, parents: np.ndarray, tokens: np.ndarray) -> None:
        classes = self._classes[tokens]
        repeats = (classes == self._last[parents])[:, None]
        ready = np.where(repeats, self._blank[parents], self._either[parents])
        sums, blanks = self._sums[classes], self._sums[-1]
        sounding, self._blank = np.full((2, *ready.shape), -np.inf)
        # With these sums taken out, a recurrence over frames is a cumulative sum of probabilities.
        sounding[:, 1:] = sums[:, 1:] + np.logaddexp.accumulate((ready - sums)[:, :-1], axis=1)
        ended = np.logaddexp.accumulate(sounding - blanks, axis=1)
        self._either, self._blank[:, 1:] = blanks + ended, blanks[1:] + ended[:, :-1]
        self._last, self._so_far = classes, self.scores[parents, classes]
        self.scores = self._next_scores()

    def follow(self, tokens: np.ndarray) -> np.ndarray:
        """The log-probability of each token after those before it, and then that of the end."""
        found = []
        for token in tokens:
            found.append(self.log_probs()[0, token])
            self.advance(np.zeros(1, int), np.array([token]))
        return np.array([*found, self.log_probs()[0, -1]])

    def _next_scores(self) -> np.ndarray:
        peak = np.maximum(self._either.max(axis=1, keepdims=True), -1e30)
        either = np.exp(self._either - peak)
        sums = either[:, :-1] @ self._probs
        # A class can follow itself only across a blank.
        repeats = np.exp(self._blank[:, :-1] - peak) * self._probs.T[self._last]
        sums[np.arange(len(sums)), self._last] = repeats.sum(axis=1)
        sums[:, -1] = either[:, -1]
        return peak + np.log(np.maximum(sums, np.exp(FLOOR)))


def forced_frames(log_probs: np.ndarray, classes: np.ndarray) -> np.ndarray | None:
    """(tokens, 2): on the best path that spells `classes`, where each begins and has ended.

    `log_probs` is (frames, classes), with the blank last. None if the frames are too few.
    """
    states = np.full(2 * len(classes) + 1, -1)
    states[1::2] = classes
    cannot_skip = states[2:] == states[:-2]  # To a blank, or to the same class again.
    steps = np.zeros((len(log_probs), len(states)), np.int8)
    choices = np.full((3, len(states)), -np.inf)
    best = np.where(np.arange(len(states)) == 0, 0, -np.inf)
    for frame, row in enumerate(np.maximum(log_probs[:, states], FLOOR)):
        choices[0], choices[1, 1:] = best, best[:-1]
        choices[2, 2:] = np.where(cannot_skip, -np.inf, best[:-2])
        steps[frame], best = choices.argmax(axis=0), choices.max(axis=0) + row
    if best[state := len(states) - 1 - int(best[-2] > best[-1])] == -np.inf:
        return None
    path = np.empty(len(log_probs), np.int64)
    for frame in reversed(range(len(log_probs))):
        path[frame], state = state, state - int(steps[frame, state])
    return np.searchsorted(path, np.arange(1, len(states))).reshape(-1, 2)
