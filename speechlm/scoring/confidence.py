"""A transcript's confidence: the share of its words that are expected to be right."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit

from speechlm.generate.hypothesis import Hypothesis, is_loop, new_frames
from speechlm.scoring.text_pairs import TextPairs

# A short phrase, this often in a row, is a loop even if the model then goes on or stops.
LOOP_REPEATS, LOOP_PHRASE_TOKENS = 5, 32
# Of the log-odds, which are infinite for a probability that has rounded to 0 or 1.
MARGIN = 1e-6
# A weak pull towards no change, so that a set without one error still has a best fit.
PRIOR_WEIGHT = 0.05


def raw_confidence(hypothesis: Hypothesis) -> float:
    """The geometric mean of the probabilities of its tokens and its end.

    A model grows ever surer of a loop, so that gets 0, as does a cut-off or an empty answer.
    """
    tokens = hypothesis.tokens
    if hypothesis.cut_off or not len(tokens) or is_loop(tokens) or _stutters(tokens[:, 0]):
        return 0.0
    return math.exp(min(hypothesis.log_prob, 0) / (new_frames(tokens) + 1))


def _stutters(tokens: np.ndarray) -> bool:
    return any(
        b"\1" * period * (LOOP_REPEATS - 1) in (tokens[period:] == tokens[:-period]).tobytes()
        for period in range(1, LOOP_PHRASE_TOKENS + 1)
    )


def word_accuracy(reference: str, hypothesis: str, normalizer: str) -> float:
    """1 less the error rate, and at least 0. In a script without spaces it counts characters."""
    [alignment] = TextPairs.normalized([""], [reference], [hypothesis], normalizer).alignments(
        "units"
    )
    return max(0.0, 1 - len(alignment.edits) / max(len(alignment.reference), 1))


class Calibration(NamedTuple):
    """Platt scaling of the log-odds. It keeps the order of the confidences, and 0 stays 0."""

    slope: float = 1
    offset: float = 0

    @classmethod
    def fit(cls, raw: np.ndarray, accuracies: np.ndarray) -> "Calibration":
        odds = _log_odds(raw)

        def cross_entropy(values: np.ndarray) -> float:
            scaled = values[0] * odds + values[1]
            fit = accuracies @ log_expit(scaled) + (1 - accuracies) @ log_expit(-scaled)
            return PRIOR_WEIGHT * ((values - (1, 0)) ** 2).sum() - fit

        return cls(*minimize(cross_entropy, (1, 0), bounds=[(0.01, None), (None, None)]).x)

    def __call__(self, raw: float) -> float:
        return raw and float(expit(self.slope * _log_odds(np.array(raw)) + self.offset))


def _log_odds(probabilities: np.ndarray) -> np.ndarray:
    return logit(np.clip(probabilities, MARGIN, 1 - MARGIN))
