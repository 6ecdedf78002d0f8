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

from speechlm.normalizers import load_normalizer, restore_small_letters
from speechlm.scoring.alignment import Alignment, splitter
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


def _along_best_path(upper: _Network, lower: _Network) -> tuple[list[_Arc], list[_Arc], Alignment]:
    """What each side says along it, and how those align."""
    said: list[_Arc] = []
    heard: list[_Arc] = []
    edits = []
    for above, below in _best_path(upper, lower):
        if not (arc := above or below) or not arc.unit:
            continue
        if not (above and below) and arc.gap_cost == _OPTIONAL:
            above = below = arc  # It counts as a word that is right.
        if not (above and below):
            edits.append(("delete" if above else "insert", len(said), len(heard)))
        elif above.unit != below.unit:
            edits.append(("replace", len(said), len(heard)))
        said += [above] if above else []
        heard += [below] if below else []
    return said, heard, Alignment([arc.unit for arc in said], [arc.unit for arc in heard], edits)


@dataclass(frozen=True)
class ChosenPairs(TextPairs):
    """The texts along each best path. Word errors are those of that very alignment."""

    chosen: Sequence[Alignment]
    units: str

    def alignments(self, units: str) -> Iterator[Alignment]:
        return iter(self.chosen) if units == self.units else super().alignments(units)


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
    normalize, split = load_normalizer(normalizer), splitter(units, normalizer)

    def units_of(text: str) -> Iterator[tuple[str, bool]]:
        for word in normalize(text).split():
            yield from ((unit, place == 0) for place, unit in enumerate(split(word)))

    texts: tuple[list[str], list[str]] = [], []
    alignments = []
    for pair in zip(references, hypotheses, strict=True):
        sides = zip(restore_small_letters(*pair, normalizer), marked, strict=True)
        *paths, alignment = _along_best_path(*(_Network(*side, units_of) for side in sides))
        alignments.append(alignment)
        for chosen, arcs in zip(texts, paths, strict=True):
            chosen.append("".join(" " * arc.starts_word + arc.unit for arc in arcs).strip())
    return ChosenPairs(ids, *texts, normalizer, alignments, units)
