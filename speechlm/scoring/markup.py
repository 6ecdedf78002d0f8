"""sclite's markup in trn files, scored as `sclite -D` scores it.

`{ a / b c / @ }` is a choice of which `@` is nothing, `(uh)` may be left out, and `word;tag` has a
tag that does not count. A text is then a network of words, and the best path through both sides'
networks is scored.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from speechlm.scoring.alignment import SPLITTERS, Alignment, Pair
from speechlm.scoring.normalizers import load_normalizer, restore_small_letters
from speechlm.scoring.text_pairs import TextPairs

_MARKUP = re.compile(r"[{}]|(?<!\S)(\([^\s()]+\)|@)(?!\S)|\\;|;\S")
_MAYBE_MARKUP = re.compile(r"[{}(@;]")
_OUTER_TOKEN = re.compile(r"[{}]|[^\s{}]+")
_INNER_TOKEN = re.compile(r"[{}/]|[^\s{}/]+")
_TAGS = re.compile(r"(?<!\\);.+")
# sclite's costs. It adds them in single precision, whose rounding decides between equal paths.
_RIGHT, _NULL, _OPTIONAL, _GAP, _SUBSTITUTION = map(np.float32, (0, 0.001, 2, 3, 4))


def has_markup(text: str) -> bool:
    return bool(_MAYBE_MARKUP.search(text) and _MARKUP.search(text))


def has_matching_braces(text: str) -> bool:
    depth = 0
    for brace in re.findall(r"[{}]", text):
        if (depth := depth + (1 if brace == "{" else -1)) < 0:
            return False
    return depth == 0


class _Arc(NamedTuple):
    unit: str
    """Empty for the null word."""
    starts_word: bool
    gap_cost: np.float32
    """Of having no counterpart on the other side."""
    follows: tuple[int, ...]


_Units = Callable[[str], Iterator[tuple[str, bool]]]


class _Network:
    """The units of a text, each after all that can come before it. Arc 0 is the start."""

    def __init__(self, text: str, is_marked: bool, units: _Units) -> None:
        self.arcs = [_Arc("", False, _RIGHT, ())]
        self.ends: tuple[int, ...] = (0,)
        self._units = units
        if is_marked:
            self._parse(text)
        else:
            self._add(text, _GAP)

    def _parse(self, text: str) -> None:
        choices: list[tuple[tuple[int, ...], list[int]]] = []  # Where each began; its ends so far.
        plain: list[str] = []  # Normalised together: "twenty five" may become one word.
        position = 0
        while token := (_INNER_TOKEN if choices else _OUTER_TOKEN).search(text, position):
            position, word = token.end(), _TAGS.sub("", token[0]).replace("\\;", ";")
            is_optional = re.fullmatch(r"\([^()]+\)", word)
            if not (is_optional or word in ("{", "}", "@") or (word == "/" and choices)):
                plain.append(word)
                continue
            self._add(" ".join(plain), _GAP)
            plain = []
            if is_optional:
                self._add(word[1:-1], _OPTIONAL)
            elif word == "@":
                self._append("", False, _NULL)
            elif word == "{":
                choices.append((self.ends, []))
            else:
                start, ends = choices[-1]
                ends += self.ends
                self.ends = start if word == "/" else tuple(dict.fromkeys(choices.pop()[1]))
        self._add(" ".join(plain), _GAP)

    def _add(self, text: str, gap_cost: np.float32) -> None:
        for unit, starts_word in self._units(text):
            self._append(unit, starts_word, gap_cost)

    def _append(self, unit: str, starts_word: bool, gap_cost: np.float32) -> None:
        self.arcs.append(_Arc(unit, starts_word, gap_cost, self.ends))
        self.ends = (len(self.arcs) - 1,)


def _best_path(upper: _Network, lower: _Network) -> list[tuple[_Arc | None, _Arc | None]]:
    """The columns of the cheapest alignment. Among equals it is the one that sclite prints."""
    costs, came_from = {(0, 0): _RIGHT}, {}
    cost_of = costs.__getitem__
    for row, above in enumerate(upper.arcs):
        for column, below in enumerate(lower.arcs):
            steps = []
            if above.unit and below.unit:
                cell = min(((a, b) for a in above.follows for b in below.follows), key=cost_of)
                step = _RIGHT if above.unit == below.unit else _SUBSTITUTION
                steps.append((costs[cell] + step, cell))
            if column:
                cell = min(((row, b) for b in below.follows), key=cost_of)
                steps.append((costs[cell] + below.gap_cost, cell))
            if row:
                cell = min(((a, column) for a in above.follows), key=cost_of)
                steps.append((costs[cell] + above.gap_cost, cell))
            if steps:
                costs[row, column], came_from[row, column] = min(steps, key=lambda one: one[0])
    path = []
    row, column = min(((a, b) for a in upper.ends for b in lower.ends), key=cost_of)
    while row or column:
        a, b = came_from[row, column]
        path.append(
            (upper.arcs[row] if a != row else None, lower.arcs[column] if b != column else None)
        )
        row, column = a, b
    return path[::-1]


def _columns(upper: _Network, lower: _Network) -> Iterator[tuple[_Arc | None, _Arc | None]]:
    for above, below in _best_path(upper, lower):
        arc = above or below
        assert arc is not None
        if not (above and below) and arc.gap_cost == _OPTIONAL:
            yield arc, arc  # It counts as a word that is right.
        elif arc.unit:
            yield above, below


@dataclass(frozen=True)
class ChosenPairs(TextPairs):
    """The texts along each best path. Word errors are those of that very alignment."""

    columns: Sequence[Sequence[Pair]]
    units: str

    def alignment(self, index: int, units: str) -> Alignment:
        if units != self.units:
            return super().alignment(index, units)
        return Alignment.of(self.columns[index])

    def counts(self, units: str) -> Iterator[tuple[int, int, int, int]]:
        for _, alignment in self.alignments(units):
            edits = [edit[0] for edit in alignment.edits]
            counted = edits.count("replace"), edits.count("delete"), edits.count("insert")
            yield len(alignment.reference), *counted


def choose_paths(
    ids: Sequence[str],
    references: Sequence[str],
    hypotheses: Sequence[str],
    normalizer: str,
    *,
    units: str,
    marked: tuple[bool, bool],
) -> ChosenPairs:
    """`marked` tells which sides have markup; in the other, braces are ordinary text."""
    normalize, split = load_normalizer(normalizer), SPLITTERS[units]

    def units_of(text: str) -> Iterator[tuple[str, bool]]:
        for word in normalize(text).split():
            yield from ((unit, place == 0) for place, unit in enumerate(split(word)))

    texts: tuple[list[str], list[str]] = [], []
    columns = []
    for pair in zip(references, hypotheses, strict=True):
        sides = zip(restore_small_letters(*pair, normalizer), marked, strict=True)
        path = list(_columns(*(_Network(text, has, units_of) for text, has in sides)))
        columns.append([Pair(*(arc.unit if arc else "" for arc in column)) for column in path])
        for side, chosen in enumerate(texts):
            arcs = filter(None, (column[side] for column in path))
            chosen.append("".join(" " * arc.starts_word + arc.unit for arc in arcs).strip())
    return ChosenPairs(ids, *texts, normalizer, columns, units)
