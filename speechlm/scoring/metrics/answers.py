"""Answers to questions: SQuAD's exact match and token F1, and accuracy over a closed set."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from speechlm.registry import register
from speechlm.scoring.metrics.base import Result
from speechlm.scoring.metrics.text import TextMetric
from speechlm.scoring.score import Score
from speechlm.scoring.text_pairs import PairsFor, TextPairs

_ARTICLES = {"a", "an", "the"}
# The letter of a choice, as in "A. Ann" and "It is (a)", which is no article.
_LETTER_A = re.compile(r"(?<![\w.'\u2019-])[Aa](?=[.,):*]+(\s|$)|\s*$)")

Tokens = tuple[str, ...]


class AnswerMetric(TextMetric):
    unit = "%"
    higher_is_better = True
    usual_normalizer = "basic"

    def tokens(self, text: str) -> Tokens:
        """Without English articles, unless there is nothing else, as in the choice "A"."""
        from speechlm.scoring.alignment import splitter

        units = tuple(splitter("units", self.normalizer)(text))
        if self.normalizer == "none":
            return units
        return tuple(unit for unit in units if unit not in _ARTICLES) or units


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


@register("choice_accuracy")
class ChoiceAccuracy(AnswerMetric):
    """An answer is right if it names its reference, and no other reference of its kind."""

    label = "choice accuracy"

    def score_texts(self, pairs_for: PairsFor) -> Score:
        written = pairs_for("none").hypotheses
        return super().score_texts(lambda name: replace(pairs_for(name), written=written))

    def measure(self, pairs: TextPairs) -> Score:
        kinds = [pairs.kinds.get(key) for key in pairs.ids]
        references = list(map(self.tokens, pairs.references))
        by_kind: defaultdict[str | None, set[Tokens]] = defaultdict(set)
        for kind, reference in zip(kinds, references, strict=True):
            by_kind[kind].add(reference)
        choices = {kind: _Choices(found) for kind, found in by_kind.items()}
        rows = []
        answers = zip(pairs.hypotheses, pairs.written, strict=True)
        for kind, right, (answer, written) in zip(kinds, references, answers, strict=True):
            said = self.tokens(answer)
            if ("a",) in by_kind[kind] and said != right and _LETTER_A.search(written):
                said = ("a", *said)
            rows.append((said == right or choices[kind].named_in(said) == {right}, 1))
        return Score(self.as_rows(rows), pairs.ids, {"choices": sum(map(len, by_kind.values()))})

    @classmethod
    def details(cls, result: Result, prefix: str) -> str:
        return f"{result[prefix + 'choices']} choices; {super().details(result, prefix)}"


class _Choices:
    def __init__(self, choices: Iterable[Tokens]) -> None:
        self._all = set(choices) - {()}
        self._lengths = sorted(set(map(len, self._all)), reverse=True)

    def named_in(self, answer: Tokens) -> set[Tokens]:
        """The longest wins, so "twenty one" does not also name "one"."""
        named, start = set(), 0
        while start < len(answer):
            spans = (answer[start : start + length] for length in self._lengths)
            if found := next((span for span in spans if span in self._all), ()):
                named.add(found)
            start += len(found) or 1
        return named
