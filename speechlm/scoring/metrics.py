"""What each metric is called, and how it follows from per-utterance statistics."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from speechlm.errors import UserError, suggest
from speechlm.scoring.resampling import Formula, informative, interval


def _mean(sums: np.ndarray) -> float:
    return float(sums[0] / sums[1]) if sums[1] else math.nan


def _percent(sums: np.ndarray) -> float:
    return float(100 * sums[0] / sums[1]) if sums[1] else math.nan


def _perplexity(sums: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(_mean(sums)))


@cache
def _sacrebleu(name: str) -> Any:
    import sacrebleu

    return getattr(sacrebleu, name)()


def _from_sacrebleu(name: str) -> Formula:
    return lambda sums: _sacrebleu(name)._compute_score_from_stats(sums.tolist()).score


@dataclass(frozen=True)
class Metric:
    key: str
    """Its name in results.json."""
    label: str
    formula: Formula
    unit: str = ""
    decimals: int = 2
    higher_is_better: bool = False

    def value(self, sums: np.ndarray) -> float | None:
        score = self.formula(sums)
        return score if math.isfinite(score) else None

    def show(self, value: float | None) -> str:
        return "n/a" if value is None else f"{value:.{self.decimals}f}{self.unit}"

    def show_interval(self, bounds: Sequence[float] | None) -> str:
        return " to ".join(f"{bound:.{self.decimals}f}" for bound in bounds) if bounds else "n/a"


METRICS = {
    "wer": Metric("wer", "WER", _percent, "%"),
    "cer": Metric("cer", "CER", _percent, "%"),
    "mer": Metric("mer", "mixed error rate", _percent, "%"),
    "accuracy": Metric("accuracy", "accuracy", _percent, "%", higher_is_better=True),
    "masked_accuracy": Metric(
        "masked_accuracy", "masked-token accuracy", _percent, "%", higher_is_better=True
    ),
    "bleu": Metric("bleu", "BLEU", _from_sacrebleu("BLEU"), higher_is_better=True),
    "chrf": Metric("chrf", "chrF", _from_sacrebleu("CHRF"), higher_is_better=True),
    "perplexity": Metric("perplexity", "perplexity", _perplexity),
    "intelligibility": Metric("judge_wer", "judge WER", _percent, "%"),
    "mcd": Metric("mcd", "MCD", _mean, " dB"),
    "stoi": Metric("stoi", "STOI", _mean, decimals=3, higher_is_better=True),
}
TEXT_METRICS = ("wer", "cer", "mer", "accuracy", "bleu", "chrf")

YARDSTICKS = {
    **{
        rate: {f"{rate}_exact": "exact", f"{rate}_normalized": "without case and punctuation"}
        for rate in ("wer", "cer", "mer")
    },
    "perplexity": {"unigram_perplexity": "unigram"},
    "intelligibility": {
        "judge_wer_real": "real audio",
        "judge_wer_resynthesized": "resynthesised",
    },
    "mcd": {"mcd_resynthesized": "resynthesised"},
    "stoi": {
        "stoi_input": "input",
        "stoi_input_resynthesized": "resynthesised input",
        "stoi_resynthesized": "resynthesised",
    },
}
"""What a metric is shown beside: the key in results.json, and its label."""


def find_metric(name: str) -> Metric:
    if name not in METRICS:
        raise UserError(f"unknown metric {name!r}. {suggest(name, METRICS)}")
    return METRICS[name]


def basis_digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Score:
    """One metric on one set."""

    metric: Metric
    rows: np.ndarray
    """(utterances, statistics): the metric's formula takes their column sums."""
    ids: Sequence[str] | None
    """The utterance of each row; None where a row stands for as many as its last column says."""
    counts: Mapping[str, int | str] = field(default_factory=dict)
    """What the score is made of, such as `words` and `deletions`."""
    extras: Mapping[str, float | str | None] = field(default_factory=dict)
    """Yardsticks and signatures, under their keys in results.json."""
    basis: Mapping[str, str] = field(default_factory=dict)
    """What two scores must have in common to be compared row by row."""

    @property
    def value(self) -> float | None:
        return self.metric.value(self.rows.sum(axis=0)) if len(self.rows) else None

    @property
    def utterances(self) -> int:
        return int(self.rows[:, -1].sum()) if self.ids is None else len(self.ids)

    def why_undefined(self) -> str:
        cause = "the references are all empty"
        if self.metric.key == "perplexity":
            cause = "the model's likelihoods are not finite"
        return f"There is no {self.metric.label}: {cause}."

    def summary(self, *, main: bool = True, seed: int = 0) -> dict[str, Any]:
        """Its part of results.json. Only a set's main metric gets the short keys."""
        prefix = "" if main else f"{self.metric.key}_"
        own = {**self.counts, "ci95": informative(interval(self.rows, self.metric.formula, seed))}
        return {
            self.metric.key: self.value,
            **{prefix + key: value for key, value in own.items()},
            **self.extras,
        }

    def by_speaker(self, speakers: Mapping[str, str]) -> dict[str, dict[str, float | None]]:
        """The score of each speaker. Empty unless some speaker has several utterances."""
        names = [speakers.get(utt_id, "(unknown)") for utt_id in self.ids or ()]
        sizes = Counter(names)
        # Kaldi's convention for unknown speakers is to make each utterance its own.
        if not speakers or len(sizes) == len(names):
            return {}
        position = {name: index for index, name in enumerate(sorted(sizes))}
        sums = np.zeros((len(position), self.rows.shape[1]))
        np.add.at(sums, [position[name] for name in names], self.rows.astype(np.float64))
        return {
            name: {self.metric.key: self.metric.value(sums[index]), "utterances": sizes[name]}
            for name, index in position.items()
        }
