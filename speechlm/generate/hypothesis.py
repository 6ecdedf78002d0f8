"""What an output must obey, and how it is scored."""

import math
from typing import NamedTuple

import numpy as np

from speechlm.config import SearchConfig

# A token adds nothing to an output's length if it ends a run of this many that came before.
PHRASE_TOKENS = 8


class Bounds(NamedTuple):
    """What one output must obey."""

    min_frames: int
    max_frames: int
    given: np.ndarray
    """The (frames, streams) tokens that it starts with."""
    cramped: bool = False
    """A sound answer may need more than `max_frames`. Otherwise only a runaway gets that far."""
    loop_frames: float = math.inf
    """From this length on, a loop is at its limit."""

    def stops(self, tokens: np.ndarray) -> bool:
        length = len(tokens)
        return length >= self.max_frames or (length >= self.loop_frames and is_loop(tokens))


class Hypothesis(NamedTuple):
    tokens: np.ndarray
    score: float
    """See `scored`."""
    cut_off: bool
    log_prob: float = 0.0


def scored(tokens: np.ndarray, log_prob: float, cut_off: bool, search: SearchConfig) -> Hypothesis:
    """Under every search, the score is the log-probability over length to the penalty's power.

    A model grows ever surer of a loop, so neither repeats nor a cut-off output count as length.
    """
    divisor = 1 if cut_off else length_divisor(tokens, search)
    return Hypothesis(tokens, float(log_prob / divisor), bool(cut_off), float(log_prob))


def is_loop(tokens: np.ndarray) -> bool:
    return 2 * new_frames(tokens) <= len(tokens) > 0


def new_frames(tokens: np.ndarray) -> int:
    if len(tokens) <= PHRASE_TOKENS:
        return len(tokens)
    starts = range(len(tokens) - PHRASE_TOKENS + 1)
    phrases = {tokens[start : start + PHRASE_TOKENS].tobytes() for start in starts}
    return len(tokens) - len(starts) + len(phrases)


def length_divisor(tokens: np.ndarray, search: SearchConfig) -> float:
    return (new_frames(tokens) + 1) ** search.length_penalty if search.length_penalty else 1
