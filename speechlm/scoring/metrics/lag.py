"""How long after its end a streaming model writes a word."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from speechlm.errors import UserError
from speechlm.formats.datadir.tables import read_table
from speechlm.formats.transcript import Word
from speechlm.registry import register
from speechlm.scoring.decoded_set import ScoredSet
from speechlm.scoring.metrics.base import Metric, Result
from speechlm.scoring.score import Score, basis_digest

EMITTED = "emitted"
# A median cannot be summed over utterances, but counts of words can. Each lag, in seconds, counts
# for the nearest of these.
BINS = np.append(np.arange(-100, 200) / 100, np.geomspace(2, 20, 50))


@register("lag")
class Lag(Metric):
    """Over the words that are right. It counts audio, and not the time that computing takes."""

    outputs = ("text",)
    label = "median lag"
    unit = " s"
    draws_baselines = False
    why_undefined = "no word is right"

    @classmethod
    def is_implied(cls, scored: ScoredSet) -> bool:
        return scored.decoded.word_times is not None

    def score(self, scored: ScoredSet) -> Score | None:
        decoded = scored.decoded
        try:
            if decoded.word_times is None:
                raise UserError("the task has no `streaming`.")
            references = decoded.word_times()
        except UserError as error:
            scored.notes.append(f"There is no lag: {scored.redact(str(error))}")
            return None
        path = decoded.directory / EMITTED
        emitted = read_table(path) if path.is_file() else {}
        rows = np.zeros((len(decoded.ids), len(BINS)), np.int32)
        for row, key in zip(rows, decoded.ids, strict=True):
            for lag in _lags(references.get(key, ()), emitted.get(key, "").split()):
                row[np.abs(BINS - lag).argmin()] += 1
        sums = rows.sum(axis=0)
        extras = {"lag_90": _quantile(sums, 0.9), "lag_99": _quantile(sums, 0.99)}
        counts, basis = {"words": int(sums.sum())}, {"utterances": basis_digest(decoded.ids)}
        return Score(rows, decoded.ids, counts, extras if sums.any() else {}, basis)

    @classmethod
    def formula(cls, sums: np.ndarray) -> float:
        return _quantile(sums, 0.5)

    @classmethod
    def baselines(cls) -> dict[str, str]:
        return {"lag_90": "90th percentile", "lag_99": "99th percentile"}

    @classmethod
    def details(cls, result: Result, prefix: str) -> str:
        return f"after the ends of {result[prefix + 'words']} right words"


def _quantile(counts: np.ndarray, share: float) -> float:
    so_far = counts.cumsum()
    return float(BINS[np.searchsorted(so_far, share * so_far[-1])]) if so_far[-1] else math.nan


def _lags(reference: Sequence[Word], emitted: list[str]) -> Iterator[float]:
    """`emitted` is each word, followed by the seconds that had been heard by then."""
    from speechlm.normalizers import load_normalizer
    from speechlm.scoring.alignment import align

    plain = load_normalizer("basic")
    # No word may become empty, which in a pair stands for a gap.
    sides = (word.word for word in reference), emitted[::2]
    pairs = align(*([plain(word).strip() or word for word in side] for side in sides)).pairs()
    words, moments = iter(reference), map(float, emitted[1::2])
    for pair in pairs:
        end = next(words).end if pair.reference else 0
        moment = next(moments) if pair.hypothesis else 0
        if pair.kind == "correct":
            yield moment - end
