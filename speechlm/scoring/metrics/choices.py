"""Accuracy over a closed set of answers, which may be given in a sentence."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from speechlm.registry import register
from speechlm.scoring.metrics.answers import AnswerMetric, Tokens
from speechlm.scoring.metrics.base import Result
from speechlm.scoring.score import Score
from speechlm.scoring.text_pairs import PairsFor, TextPairs

# The letter of a choice, as in "A. Ann" and "It is (a)", which is no article.
_LETTER_A = re.compile(r"(?<![\w.'\u2019-])[Aa](?=[.,):*]+(\s|$)|\s*$)")
# Punctuation that makes another answer becomes a symbol, which `basic` keeps.
_SYMBOLS = {
    "\N{MINUS SIGN}": re.compile(r"(?<![\w-])[-\u2013](?=\d)"),
    "\N{BULLET OPERATOR}": re.compile(r"(?<=\d)[.,:/](?=\d)"),
    "\N{MUSIC SHARP SIGN}": re.compile(r"(?<=\b[A-Ga-g])#"),
}


@register("choice_accuracy")
class ChoiceAccuracy(AnswerMetric):
    """An answer is right if it names its reference, and no other reference of its kind."""

    label = "choice accuracy"

    def score_texts(self, pairs_for: PairsFor) -> Score:
        written = pairs_for("none")
        return super().score_texts(lambda name: replace(pairs_for(name), written=written))

    def measure(self, pairs: TextPairs) -> Score:
        written = pairs.written or pairs
        if self.normalizer == "basic":
            pairs = TextPairs.normalized(
                pairs.ids,
                map(_with_symbols, written.references),
                map(_with_symbols, written.hypotheses),
                "basic",
            )
        references = list(map(self.split, pairs.references))
        by_kind: dict[str | None, list[int]] = {}
        for number, key in enumerate(pairs.ids):
            by_kind.setdefault(written.kinds.get(key), []).append(number)
        rows, count = [(False, 1)] * len(references), 0
        for own in by_kind.values():
            found = [(references[n], written.references[n]) for n in own]
            choices = _Choices(found, self.without_articles)
            count += len(choices.all)
            for n in own:
                answer = self.split(pairs.hypotheses[n]), written.hypotheses[n]
                rows[n] = choices.names_only(references[n], *answer), 1
        return Score(self.as_rows(rows), pairs.ids, {"choices": count})

    @classmethod
    def details(cls, result: Result, prefix: str) -> str:
        return f"{result[prefix + 'choices']} choices; {super().details(result, prefix)}"


def _with_symbols(text: str) -> str:
    for symbol, pattern in _SYMBOLS.items():
        text = pattern.sub(symbol, text)
    return text


class _Choices:
    def __init__(
        self, references: Sequence[tuple[Tokens, str]], without_articles: Callable[[Tokens], Tokens]
    ) -> None:
        """From each reference's words, and its text as it was written."""
        self._without_articles = without_articles
        pairs = {pair for words, _ in references for pair in pairwise(words)}
        # The `a` of "Speaker A" is a letter, and so is that of "A minor" beside "E minor".
        self._lettered: set[Tokens] = {("a", b) for a, b in pairs if re.fullmatch("[b-g]", a)}
        for words, text in references:
            if _LETTER_A.search(text):
                self._lettered |= {words[:2], words[-2:]}
        self.all = {self._tokens(words) for words, _ in references}
        self._lengths = sorted(set(map(len, self.all)) - {0}, reverse=True)

    def _tokens(self, words: Tokens) -> Tokens:
        def is_letter(at: int) -> bool:
            pairs = words[max(at - 1, 0) : at + 1], words[at : at + 2]
            return any(len(pair) == 2 and pair in self._lettered for pair in pairs)

        marked = ("A" if word == "a" and is_letter(at) else word for at, word in enumerate(words))
        return self._without_articles(tuple(marked))

    def names_only(self, reference: Tokens, answer: Tokens, written: str) -> bool:
        right, said = self._tokens(reference), self._tokens(answer)
        if said == right:
            return True
        if ("a",) in self.all and _LETTER_A.search(written):
            said = ("a", *said)
        return self._named_in(said) == {right}

    def _named_in(self, answer: Tokens) -> set[Tokens]:
        """The longest wins, so "twenty one" does not also name "one"."""
        named, start = set(), 0
        while start < len(answer):
            spans = (answer[start : start + length] for length in self._lengths)
            if found := next((span for span in spans if span in self.all), ()):
                named.add(found)
            start += len(found) or 1
        return named
