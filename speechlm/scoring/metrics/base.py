"""What every metric says of itself, and what follows from that."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from speechlm import config as sections
from speechlm.config.score import MetricConfig, ScoreConfig
from speechlm.errors import UserError
from speechlm.registry import METRICS, Registered
from speechlm.scoring.decoded_set import ScoredSet
from speechlm.scoring.resampling import interval
from speechlm.scoring.score import Score

Result = Mapping[str, Any]
"""One set's entry in results.json."""


class Metric(Registered):
    """A function of the sums of per-utterance statistics, so that it can be resampled.

    One instance scores all sets of an experiment. Showing and comparing need only the class.
    """

    registry = METRICS
    Config: ClassVar[Any] = MetricConfig
    outputs: ClassVar[tuple[str, ...]] = ("text", "speech")
    """What a task must produce for it."""
    needs: ClassVar[str | None] = None
    """A table that stage 7 must make from the references: `likelihood` or `masked`."""
    label: ClassVar[str] = ""
    """Unset: its name."""
    unit: ClassVar[str] = ""
    decimals: ClassVar[int] = 2
    higher_is_better: ClassVar[bool] = False
    is_shown_first: ClassVar[bool] = False
    """Even before the task's main metric."""
    draws_baselines: ClassVar[bool] = True
    """As bars in the report."""
    why_undefined: ClassVar[str] = "its value is not a finite number"

    def __init__(self, config: ScoreConfig) -> None:
        self.settings = config.settings_of(self.name)

    def score(self, scored: ScoredSet) -> Score | None:
        """None if it cannot be computed; a note or a listed utterance of `scored` says why."""
        raise NotImplementedError

    @classmethod
    def is_implied(cls, scored: ScoredSet) -> bool:
        """Whether a set gets it although its task does not name it."""
        return False

    @classmethod
    def why_unavailable(cls, config: sections.Config) -> str | None:
        """If this experiment can never get it, the cause and the remedy: "needs ..."."""
        return None

    @classmethod
    def formula(cls, sums: np.ndarray) -> float:
        """The first sum over the second; a percentage if that is the unit."""
        scale = 100 if cls.unit == "%" else 1
        return float(scale * sums[0] / sums[1]) if sums[1] else math.nan

    @classmethod
    def key(cls) -> str:
        """Its name in results.json."""
        return cls.name

    @classmethod
    def title(cls, result: Result | None = None) -> str:
        return cls.label or cls.name

    @classmethod
    def baselines(cls) -> dict[str, str]:
        """The label of each of a score's `extras` that is shown beside it."""
        return {}

    @classmethod
    def details(cls, result: Result, prefix: str) -> str:
        """What the score is made of. `prefix` begins the keys of its `counts`."""
        return ""

    @classmethod
    def warning(cls, result: Result) -> str | None:
        """A few words that stand before all scores of the set."""
        return None

    @classmethod
    def as_rows(cls, statistics: Sequence[Sequence[float]]) -> np.ndarray:
        rows = np.array(statistics)
        if rows.ndim != 2 or rows.dtype.kind not in "bif":
            raise UserError(
                f"{cls.plugin}: `statistics` of the metric {cls.name} returned {statistics[0]!r}. "
                "Return numbers to be summed, such as `value, 1` for the mean of a value."
            )
        return rows

    @classmethod
    def value(cls, rows: np.ndarray) -> float | None:
        value = float(cls.formula(rows.sum(axis=0)))
        return value if math.isfinite(value) else None

    @classmethod
    def show(cls, value: float | None) -> str:
        return "n/a" if value is None else f"{value:.{cls.decimals}f}{cls.unit}"

    @classmethod
    def show_interval(cls, bounds: Sequence[float] | None) -> str:
        return " to ".join(f"{bound:.{cls.decimals}f}" for bound in bounds) if bounds else "n/a"

    @classmethod
    def summary(cls, score: Score, *, main: bool = True, seed: int = 0) -> dict[str, Any]:
        """Its part of results.json. Only a set's main metric gets the short keys."""
        prefix = "" if main else f"{cls.key()}_"
        own = {**score.counts, "ci95": interval(score.rows, cls.formula, seed)}
        return {
            cls.key(): cls.value(score.rows),
            **{prefix + key: value for key, value in own.items()},
            **score.extras,
        }
