"""sacrebleu's BLEU and chrF, from the statistics that its own significance tests resample."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from speechlm.registry import register
from speechlm.scoring.metrics.base import Result
from speechlm.scoring.metrics.text import TextMetric
from speechlm.scoring.score import Score
from speechlm.scoring.scripts import HAN_OR_KANA, OTHER_UNSPACED, share
from speechlm.scoring.text_pairs import TextPairs

# sacrebleu holds every n-gram of the references that it is given at once.
_SENTENCES_AT_ONCE = 2000


@cache
def _scorer(name: str, **options: str) -> Any:
    import sacrebleu

    return getattr(sacrebleu, name.upper())(**options)


class _Sacrebleu(TextMetric):
    higher_is_better = True

    def _options(self, references: Sequence[str]) -> dict[str, str]:
        return {}

    def measure(self, pairs: TextPairs) -> Score:
        scorer, blocks = _scorer(self.name, **self._options(pairs.references)), []
        for start in range(0, len(pairs.ids), _SENTENCES_AT_ONCE):
            block = slice(start, start + _SENTENCES_AT_ONCE)
            statistics = scorer._extract_corpus_statistics(
                pairs.hypotheses[block], [pairs.references[block]]
            )
            blocks.append(np.array(statistics, dtype=np.int64))
        signature = str(scorer.get_signature())
        if pairs.normalizer != "none":
            signature += f"|normalizer:{pairs.normalizer}"
        return Score(np.vstack(blocks), pairs.ids, extras={f"{self.name}_signature": signature})

    @classmethod
    def formula(cls, sums: np.ndarray) -> float:
        return _scorer(cls.name)._compute_score_from_stats(sums.tolist()).score

    @classmethod
    def details(cls, result: Result, prefix: str) -> str:
        return result[f"{cls.name}_signature"]


@register("bleu")
class Bleu(_Sacrebleu):
    label = "BLEU"

    def _options(self, references: Sequence[str]) -> dict[str, str]:
        """The usual tokenizer splits at spaces, which gives a script without them a BLEU near 0."""
        han, both, others = (
            share(one, references) for one in (r"\p{Han}", HAN_OR_KANA, OTHER_UNSPACED)
        )
        if both + others <= 1 / 3:
            return {"tokenize": "13a"}
        return {"tokenize": "char" if both - han + others > han / 10 else "zh"}


@register("chrf")
class Chrf(_Sacrebleu):
    label = "chrF"
