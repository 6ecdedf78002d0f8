"""A table of transcripts holds ids and words. What else most lines have would be learnt too."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.disk_table import DiskTable

_COLUMNS = "further columns", "Keep only each id and its words"
_QUOTES = "quotes around the words, as CSV has them", "Write the lines without a CSV library"
_SIGN = "a sign after each id", "Leave only a space between the id and its words"
_PATTERNS = {
    _SIGN: re.compile(r"[-|:=\u2013\u2014]\s"),
    _QUOTES: re.compile(r'"[^"]*+(""[^"]*+)*+"$'),
    _COLUMNS: re.compile(r"\d+\.\d+\s+\d+\.\d+\s"),
}
_AS_IN_IDS = re.compile(r"[\d_]|\w[-./\\]\w|^utt|^[a-zB-HJ-Z]$")
_LINES_TO_TELL_BY = 100
_NEARLY_ALL = 0.9

_Fault = tuple[str, str]
"""A cause and its remedy."""


def most(answers: Iterable[object]) -> bool:
    return sum(1 if answer else -1 for answer in answers) > 0


def may_be_word(key: str) -> bool:
    """Whether what stands in the place of an id may be a sentence's first word."""
    return not _AS_IN_IDS.search(key)


def require_ids(path: Path, table: DiskTable, conflicts: Mapping[str, str]) -> None:
    """Of what `scan_table` read. Sentences often begin alike, so their first words conflict."""
    words = list(filter(may_be_word, conflicts))
    if len(words) >= max(3, (len(table) + len(conflicts)) / 10):
        raise UserError(
            f"{path} seems to have no ids, so each line's first word would be taken for one: "
            f"{conflicts[words[0]]}. Put an id before each line, as `cat -n` does."
        )


def require_plain_text(path: Path, table: DiskTable) -> None:
    """`table` is what `scan_table` read from `path`."""
    head = islice(table.values(), _LINES_TO_TELL_BY)
    if fault := fault_of(head) and fault_of(table.values()):
        line, text = min((n, text) for _, text, n in table.rows if _kind_of(text)[0] == fault)
        raise UserError(
            f"{path} has {fault[0]}, which would be taken for words, as in line {line}: "
            f"{text[:60]!r}. {fault[1]}, or save it as a .tsv with a header such as audio, text."
        )


def _kind_of(text: str) -> tuple[_Fault | None, int]:
    """Tabs between all the words are harmless, and show in unequal numbers of them."""
    if tabs := text.count("\t"):
        return _COLUMNS, tabs
    return next((fault for fault, pattern in _PATTERNS.items() if pattern.match(text)), None), 0


def fault_of(texts: Iterable[str]) -> _Fault | None:
    """What nearly all of them have besides words."""
    kinds: Counter[tuple[_Fault | None, int]] = Counter()
    single_words = 0
    for text in filter(None, texts):
        kinds[kind := _kind_of(text)] += 1
        single_words += not kind[0] and " " not in text
    for (fault, _), count in kinds.items():
        # CSV quotes only what holds a space, where that is its separator.
        lines = kinds.total() - (single_words if fault == _QUOTES else 0)
        least = 2 if fault == _COLUMNS else 5  # A few lines of dialogue may have dashes or quotes.
        if fault and count >= max(least, _NEARLY_ALL * lines):
            return fault
    return None
