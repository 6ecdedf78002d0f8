"""Answers to questions: SQuAD's exact match and token F1."""

from collections import Counter

from speechlm.registry import register
from speechlm.scoring.metrics.text import TextMetric

_ARTICLES = {"a", "an", "the"}

Tokens = tuple[str, ...]


class AnswerMetric(TextMetric):
    unit = "%"
    higher_is_better = True
    usual_normalizer = "basic"

    def split(self, text: str) -> Tokens:
        from speechlm.scoring.alignment import splitter

        return tuple(splitter("units", self.normalizer)(text))

    def without_articles(self, units: Tokens) -> Tokens:
        """Unless there is nothing else, as in the choice "A"."""
        if self.normalizer == "none":
            return units
        return tuple(unit for unit in units if unit not in _ARTICLES) or units

    def tokens(self, text: str) -> Tokens:
        return self.without_articles(self.split(text))


@register("exact_match")
class ExactMatch(AnswerMetric):
    label = "exact match"

    def statistics(self, reference: str, hypothesis: str) -> tuple[int, int]:
        return self.tokens(reference) == self.tokens(hypothesis), 1


@register("token_f1")
class TokenF1(AnswerMetric):
    label = "token F1"

    def statistics(self, reference: str, hypothesis: str) -> tuple[float, int]:
        right, said = Counter(self.tokens(reference)), Counter(self.tokens(hypothesis))
        total = right.total() + said.total()
        return 2 * (right & said).total() / total if total else 1.0, 1
