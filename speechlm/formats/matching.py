"""Matching a known text with what a recogniser heard, letter by letter.

Either may have whole passages that the other lacks. An edit distance would scatter the letters
next to such a passage all over it, so here a passage costs the same whatever its length.
"""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from speechlm.formats.transcript import ends_sentence

# So many equal letters in a row are no accident, except for a few at each end.
ANCHOR_LETTERS, DOUBTED_LETTERS = 28, 10
# A letter that agrees gains 1, and any other costs 1. These are the costs of a passage's two ends.
AT_SENTENCE, AT_WORD, NEVER = 3, 6, 1 << 20
# Between two anchors. So much without one is some other text.
MOST_CELLS = 30_000_000


class Letters(NamedTuple):
    """Of some words."""

    text: str
    owners: np.ndarray
    """The word of each."""
    costs: np.ndarray
    """Of a passage's beginning or ending before each, and after the last."""

    @classmethod
    def of(cls, words: Sequence[str]) -> "Letters":
        own = list(map(letters, words))
        counts = np.array(list(map(len, own)), np.int64)
        costs = np.full(counts.sum() + 1, NEVER, np.int32)
        costs[counts.cumsum()] = [AT_SENTENCE if ends_sentence(one) else AT_WORD for one in words]
        costs[[0, -1]] = AT_SENTENCE
        return cls("".join(own), np.arange(len(own)).repeat(counts), costs)


def letters(text: str) -> str:
    """Its letters and digits, in one case and without accents."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text.casefold())))


def agreement(text: str, heard: str) -> float:
    """The share of letters that need no edit."""
    return Levenshtein.normalized_similarity(letters(text), letters(heard))


def paired_letters(known: Letters, heard: Letters) -> np.ndarray:
    """For each letter of `known`, the one of `heard` that stands for it, or -1."""
    pairs, row, column = np.full(len(known.text), -1), 0, 0
    anchors = [
        (block.a + DOUBTED_LETTERS, block.b + DOUBTED_LETTERS, block.size - 2 * DOUBTED_LETTERS)
        for block in Levenshtein.editops(known.text, heard.text).as_matching_blocks()
        if block.size >= ANCHOR_LETTERS
    ]
    for first, other, size in [*anchors, (len(known.text), len(heard.text), 0)]:
        if (first - row) * (other - column) <= MOST_CELLS:
            texts = known.text[row:first], heard.text[column:other]
            costs = known.costs[row : first + 1], heard.costs[column : other + 1]
            for own, theirs in _best_pairs(*texts, *costs):
                pairs[row + own] = column + theirs
        row, column = first + size, other + size
        pairs[first:row] = range(other, column)
    return pairs


def _best_pairs(
    known: str, heard: str, row_costs: np.ndarray, column_costs: np.ndarray
) -> list[tuple[int, int]]:
    codes, steps = np.array(list(map(ord, heard))), np.arange(len(heard) + 1, dtype=np.int32)
    scores = np.empty((len(known) + 1, len(heard) + 1), np.int32)
    leaving = np.full(len(heard) + 1, -NEVER, np.int32)  # The best start of a passage above.
    own = np.where(steps, -NEVER, 0)
    for row in range(len(known) + 1):
        if row:
            above = scores[row - 1]
            own = np.maximum(above - 1, leaving - row_costs[row])
            own[1:] = np.maximum(own[1:], above[:-1] + 2 * (codes == ord(known[row - 1])) - 1)
        own = np.maximum.accumulate(own + steps) - steps
        own = np.maximum(own, np.maximum.accumulate(own - column_costs) - column_costs)
        scores[row] = np.maximum.accumulate(own + steps) - steps
        leaving = np.maximum(leaving, scores[row] - row_costs[row])

    pairs, row, column = [], len(known), len(heard)
    while row and column:
        score, gain = scores[row, column], 1 if known[row - 1] == heard[column - 1] else -1
        if score == scores[row - 1, column - 1] + gain:
            pairs.append((row := row - 1, column := column - 1))
        elif score == scores[row - 1, column] - 1:
            row -= 1
        elif score == scores[row, column - 1] - 1:
            column -= 1
        elif (above := scores[:row, column] - row_costs[:row]).max() - row_costs[row] == score:
            row = int(above.argmax())
        else:
            column = int((scores[row, :column] - column_costs[:column]).argmax())
    return pairs
