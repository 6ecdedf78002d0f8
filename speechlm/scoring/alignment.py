"""Minimum-edit alignment of a hypothesis with its reference, in words or smaller units."""

import unicodedata
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import regex
from rapidfuzz.distance import Levenshtein

from speechlm.scoring.scripts import UNSPACED

_SINGLE = rf"[{UNSPACED}[\p{{scx=Hangul}}&&\p{{L}}]]"
_MIXED_UNIT = regex.compile(rf"{_SINGLE}\p{{M}}*|[\S--{_SINGLE}]+", regex.VERSION1)
_OPTIONAL_SPACE = regex.compile(rf"(?<={UNSPACED}) | (?={UNSPACED})", regex.VERSION1)


def _characters(text: str) -> str:
    return " ".join(text.split())


def _characters_as_read(text: str) -> str:
    """Beside a script without spaces, a space is punctuation or somebody's segmentation."""
    text = _characters(text)
    return text if text.isascii() else _OPTIONAL_SPACE.sub("", text)


def splitter(units: str, normalizer: str) -> Callable[[str], Sequence[str]]:
    """Into `words`, `characters` or `units`: words, but characters in scripts without spaces."""
    if units == "characters":
        return _characters_as_read if normalizer == "basic" else _characters
    return str.split if units == "words" else _MIXED_UNIT.findall


class Pair(NamedTuple):
    """One column of an alignment. The side that has no unit there is empty."""

    reference: str
    hypothesis: str

    @property
    def kind(self) -> str:
        if self.reference == self.hypothesis:
            return "correct"
        if self.reference and self.hypothesis:
            return "substitution"
        return "deletion" if self.reference else "insertion"


class Alignment(NamedTuple):
    """Kept as its edits alone, since most units are correct and an object for each is slow."""

    reference: Sequence[str]
    hypothesis: Sequence[str]
    edits: Sequence[Any]
    """rapidfuzz's (operation, position in the reference, position in the hypothesis)."""

    def counts(self) -> tuple[int, int, int, int]:
        """The reference's units, and the substitutions, deletions and insertions."""
        kinds = [edit[0] for edit in self.edits]
        substituted, deleted = kinds.count("replace"), kinds.count("delete")
        return len(self.reference), substituted, deleted, kinds.count("insert")

    def pairs(self) -> list[Pair]:
        """Every column: `a b c d` and `a c d e` give `aa b_ cc dd _e`."""
        upper, lower = list(self.reference), list(self.hypothesis)
        # From the end, so that a gap does not move the positions still to come.
        for edit, source, target in reversed(self.edits):
            if edit == "insert":
                upper.insert(source, "")
            elif edit == "delete":
                lower.insert(target, "")
        # What `Pair._make` does, without a Python call for each unit.
        return list(map(tuple.__new__, repeat(Pair), zip(upper, lower, strict=True)))


def align(reference: Sequence[str], hypothesis: Sequence[str]) -> Alignment:
    return Alignment(reference, hypothesis, Levenshtein.editops(reference, hypothesis).as_list())


def _width(text: str) -> int:
    """Terminal cells: two for a CJK character, none for a combining mark."""
    if text.isascii():
        return len(text)
    return sum(
        1 + (unicodedata.east_asian_width(character) in "WF")
        for character in text
        if unicodedata.category(character) != "Mn"
    )


def format_alignment(pairs: Sequence[Pair]) -> str:
    """Three lines: the reference, the hypothesis, and S, D or I under each error."""
    upper, lower, marks = ["REF:"], ["HYP:"], ["    "]
    for reference, hypothesis in pairs:
        if reference == hypothesis and reference.isascii():  # Most columns.
            under = " " * len(reference)
        else:
            widths = _width(reference), _width(hypothesis)
            width = max(1, *widths)
            mark = "S" if reference and hypothesis else "D" if reference else "I"
            under = (" " if reference == hypothesis else mark).ljust(width)
            reference = reference + " " * (width - widths[0]) if reference else "*" * width
            hypothesis = hypothesis + " " * (width - widths[1]) if hypothesis else "*" * width
        upper.append(reference)
        lower.append(hypothesis)
        marks.append(under)
    return "\n".join([" ".join(line).rstrip() for line in (upper, lower, marks)])
