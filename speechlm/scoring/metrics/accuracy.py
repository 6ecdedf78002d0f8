"""The share of utterances whose hypothesis is the reference."""

from speechlm.registry import register
from speechlm.scoring.metrics.base import Result
from speechlm.scoring.metrics.text import TextMetric


@register("accuracy")
class Accuracy(TextMetric):
    unit = "%"
    higher_is_better = True

    def statistics(self, reference: str, hypothesis: str) -> tuple[int, int]:
        return reference.split() == hypothesis.split(), 1

    @classmethod
    def details(cls, result: Result, prefix: str) -> str:
        return f"exact match; {super().details(result, prefix)}"
