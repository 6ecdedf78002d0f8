"""The fewest edits that turn a reference into its hypothesis, in three kinds of unit."""

from dataclasses import replace
from itertools import chain
from operator import eq

import numpy as np

from speechlm.registry import register
from speechlm.scoring.decoded_set import ScoredSet
from speechlm.scoring.metrics.base import Result
from speechlm.scoring.metrics.text import TextMetric
from speechlm.scoring.score import Score
from speechlm.scoring.scripts import OTHER_UNSPACED, lacks_spaces, share
from speechlm.scoring.text_pairs import PairsFor, TextPairs

_EDITS = "substitutions", "deletions", "insertions"


class ErrorRate(TextMetric):
    """Its statistics are an utterance's errors and the units of its reference."""

    unit = "%"
    usual_normalizer = "basic"
    draws_baselines = False
    why_undefined = "the references are all empty"

    def measure(self, pairs: TextPairs) -> Score:
        counts = (alignment.counts() for alignment in pairs.alignments(self.units))
        table = np.fromiter(chain.from_iterable(counts), np.int64).reshape(-1, 4)
        totals = dict(zip((self.units, *_EDITS), table.sum(axis=0).tolist(), strict=True))
        rows = np.column_stack([table[:, 1:].sum(axis=1), table[:, 0]])
        return Score(rows, pairs.ids, counts={**totals, "unit": self._unit_of(pairs)})

    def _unit_of(self, pairs: TextPairs) -> str:
        return self.units.removesuffix("s")

    def score_texts(self, pairs_for: PairsFor) -> Score:
        """A normalised rate has the exact one beside it, and an exact one the normalised."""
        score, is_exact = super().score_texts(pairs_for), self.normalizer == "none"
        other = pairs_for("basic" if is_exact else "none")
        is_same = self.units == "words" and all(map(eq, pairs_for(self.normalizer), other))
        value = self.value((score if is_same else self.measure(other)).rows)
        if is_exact and value == self.value(score.rows):
            return score
        key = "normalized" if is_exact else "exact"
        return replace(score, extras={f"{self.name}_{key}": value})

    @classmethod
    def baselines(cls) -> dict[str, str]:
        return {
            f"{cls.name}_exact": "exact",
            f"{cls.name}_normalized": "without case and punctuation",
        }

    @classmethod
    def details(cls, result: Result, prefix: str) -> str:
        edits = ", ".join(f"{result[prefix + kind]} {kind[:3]}" for kind in _EDITS)
        total = f"{result[prefix + cls.units]} {cls.units}"
        if cls.units == "units":
            total += f" (each a {result[prefix + 'unit']})"
        return f"{edits} in {total}; {super().details(result, prefix)}"


@register("wer")
class WordErrorRate(ErrorRate):
    label = "WER"
    units = path_units = "words"


@register("cer")
class CharacterErrorRate(ErrorRate):
    label = "CER"
    units = "characters"

    @classmethod
    def is_implied(cls, scored: ScoredSet) -> bool:
        """Without spaces, a "word" is a whole phrase."""
        return "wer" in scored.pairs and lacks_spaces(scored.pairs["wer"].references)


@register("mer")
class MixedErrorRate(ErrorRate):
    """WER, except that it also fits scripts without spaces."""

    label = "mixed error rate"
    units = "units"

    def _unit_of(self, pairs: TextPairs) -> str:
        if share(OTHER_UNSPACED, pairs.references):
            return "character of a script without spaces, or other word"
        return "CJK character or other word"
