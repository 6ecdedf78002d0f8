"""The base of metrics that compare a hypothesis with its reference."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from speechlm.config.score import ScoreConfig
from speechlm.scoring.decoded_set import ScoredSet
from speechlm.scoring.metrics.base import Metric, Result
from speechlm.scoring.score import Score
from speechlm.scoring.text_pairs import PairsFor, TextPairs


class TextMetric(Metric):
    outputs = ("text",)
    usual_normalizer: ClassVar[str] = "none"
    """Where `score.normalizer` is unset."""
    units: ClassVar[str] = "words"
    """What its alignments are made of: `words`, `characters` or `units`."""
    path_units: ClassVar[str] = "units"
    """In which the best path through sclite's markup is found."""

    def __init__(self, config: ScoreConfig) -> None:
        super().__init__(config)
        self.normalizer = config.normalizer or self.usual_normalizer

    def statistics(self, reference: str, hypothesis: str) -> Sequence[float]:
        """Of one utterance, after the normaliser."""
        raise NotImplementedError

    def measure(self, pairs: TextPairs) -> Score:
        return Score(self.as_rows([self.statistics(*pair) for pair in pairs]), pairs.ids)

    def score_texts(self, pairs_for: PairsFor) -> Score:
        pairs = pairs_for(self.normalizer)
        score = self.measure(pairs)
        counts = {**score.counts, "normalizer": self.normalizer}
        return replace(score, counts=counts, basis=pairs.basis())

    def score(self, scored: ScoredSet) -> Score:
        scored.pairs[self.name] = scored.pairs_for(self.normalizer)
        return self.score_texts(scored.pairs_for)

    @classmethod
    def details(cls, result: Result, prefix: str) -> str:
        return f"normalizer: {result[prefix + 'normalizer']}"
