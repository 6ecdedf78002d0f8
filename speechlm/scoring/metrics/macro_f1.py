"""The mean F1 of the classes in the references, so that a rare one counts as much as any."""

import math

import numpy as np

from speechlm.formats.datadir import known_modality
from speechlm.registry import register
from speechlm.scoring.decoded_set import ScoredSet
from speechlm.scoring.metrics.base import Result
from speechlm.scoring.metrics.text import TextMetric
from speechlm.scoring.score import Score
from speechlm.scoring.text_pairs import TextPairs

# With thousands, as of speakers, its interval takes minutes.
MOST_IMPLIED_CLASSES = 100


@register("macro_f1")
class MacroF1(TextMetric):
    label = "macro-F1"
    unit = "%"
    higher_is_better = True

    @classmethod
    def is_implied(cls, scored: ScoredSet) -> bool:
        table = scored.decoded.target_file
        return (
            known_modality(table) == "label"
            and len(set(scored.decoded.reference_table(table).values())) <= MOST_IMPLIED_CLASSES
        )

    def measure(self, pairs: TextPairs) -> Score:
        """For each class: whether it was found; and how often it is the reference or the answer."""
        labels = [[" ".join(text.split()) for text in pair] for pair in pairs]
        classes = {name: n for n, name in enumerate(sorted({right for right, _ in labels}))}
        rows = np.zeros((len(labels), 2, len(classes)), np.int8)
        for (found, named), (right, answer) in zip(rows, labels, strict=True):
            found[classes[right]], named[classes[right]] = right == answer, 1
            if answer in classes:
                named[classes[answer]] += 1
        return Score(rows.reshape(len(rows), -1), pairs.ids, {"classes": len(classes)})

    @classmethod
    def formula(cls, sums: np.ndarray) -> float:
        found, named = sums.reshape(2, -1)
        occurs = named > 0
        return float(200 * np.mean(found[occurs] / named[occurs])) if occurs.any() else math.nan

    @classmethod
    def details(cls, result: Result, prefix: str) -> str:
        return f"mean of {result[prefix + 'classes']} classes"
