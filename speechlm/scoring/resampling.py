"""Confidence intervals and a paired test for any score that is a function of column sums.

Both draw how often each *distinct* row occurs instead of drawing the rows one by one. The
distribution is the same, a million utterances cost little more than a thousand, and the order
of the utterances cannot change the result.
"""

import math
from collections.abc import Callable

import numpy as np

Formula = Callable[[np.ndarray], float]
"""Turns the column sums of per-utterance statistics into a score; NaN where there is none."""

BOOTSTRAP_DRAWS = 1000
PERMUTATIONS = 10_000
LEVEL = 0.05
"""A p-value under this is significant."""
FEWEST_TO_TEST = 6
"""With fewer rows, not even a win on every one has a two-sided p under 0.05."""


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows and their counts, many times faster than `np.unique(axis=0)`."""
    rows = rows[np.lexsort(rows.T)]
    starts = np.flatnonzero(np.r_[True, (rows[1:] != rows[:-1]).any(axis=1)])
    return rows[starts].astype(np.float64), np.diff(starts, append=len(rows))


def interval(rows: np.ndarray, formula: Formula, seed: int = 0) -> list[float] | None:
    """The 95% percentile bootstrap interval of `formula` over (utterances, statistics) rows.

    None if it has no width, as from one utterance or no error at all. The bootstrap then saw no
    variation, which is not to say that there is none.
    """
    distinct, counts = _distinct(rows)
    shares = counts / len(rows)
    random = np.random.default_rng(seed)
    scores = np.array(
        [formula(random.multinomial(len(rows), shares) @ distinct) for _ in range(BOOTSTRAP_DRAWS)]
    )
    scores = scores[np.isfinite(scores)]
    if len(scores) == 0:
        return None
    low, high = np.percentile(scores, [2.5, 97.5]).tolist()
    return None if math.isclose(low, high, abs_tol=1e-12) else [low, high]


def difference_interval(
    first: np.ndarray, second: np.ndarray, formula: Formula, seed: int = 0
) -> list[float] | None:
    """The interval of second minus first, with the same utterances drawn for both."""
    width = first.shape[1]
    return interval(
        np.hstack([first, second]), lambda sums: formula(sums[width:]) - formula(sums[:width]), seed
    )


def paired_p_value(
    first: np.ndarray,
    second: np.ndarray,
    formula: Formula,
    seed: int = 0,
    draws: int = PERMUTATIONS,
) -> float:
    """Two-sided paired permutation test.

    The chance of a gap at least as wide as the observed one, if a coin had decided for each
    utterance which of its two results belongs to which system.
    """
    first_sums, second_sums = first.sum(axis=0), second.sum(axis=0)
    # The margin keeps rounding from breaking a tie with the observed gap.
    observed = abs(formula(second_sums) - formula(first_sums)) * (1 - 1e-9)
    changes, counts = _distinct(second - first)
    random = np.random.default_rng(seed)
    as_wide = 0
    for _ in range(draws):
        moved = random.binomial(counts, 0.5) @ changes
        as_wide += abs(formula(second_sums - moved) - formula(first_sums + moved)) >= observed
    return float(as_wide + 1) / (draws + 1)


def holm(p_values: np.ndarray, tests: int) -> np.ndarray:
    """Adjusted for being some of `tests` tests. Those that were not made count as failed."""
    order = np.argsort(p_values)
    stepped = np.maximum.accumulate(p_values[order] * (tests - np.arange(len(order))))
    return np.minimum(stepped, 1)[np.argsort(order)]
