"""Kaldi's "id value" files, and the list of what could not be used."""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, TypeVar

from speechlm.errors import UserError
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.spool import PAGE_ROWS, Row, Spool, batched, key_of, ordered
from speechlm.storage import staged
from speechlm.text_files import read_lines, read_raw_lines

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

REJECTED_FILE = "rejected.tsv"
# What went wrong with utterances that are decoded and scored all the same.
LISTED_FILE = "listed.tsv"
CONFLICT = "the id is used twice with different content"
_ESCAPED = "\x02"


class Rejection(NamedTuple):
    id: str
    file: str
    reason: str
    """The cause, then any particulars in brackets: "the file is empty (a.wav) [wav.scp:3]"."""


def scan_table(path: Path, rows: Iterable[Row] | None = None) -> tuple[DiskTable, dict[str, str]]:
    """A table of any size, as rows of (id, value, line); and why any id is not among them."""
    values, pairs = unique_rows(rows or numbered_rows(path), lambda row: f"{path}:{row[2]}")
    return values, conflicts_in(path, pairs)


def conflicts_in(path: Path, pairs: Iterable[tuple[Row, Row]]) -> dict[str, str]:
    """By id, the reason for each conflict that `unique_rows` found among one file's lines."""
    return {
        key: conflict_reason(key, f"{path}:{line}", other[2]) for (key, _, line, *_), other in pairs
    }


def numbered_rows(path: Path) -> Iterator[tuple[str, str, int]]:
    for number, line in read_lines(path):
        fields = line.split(None, 1)
        yield fields[0], fields[1] if len(fields) > 1 else "", number


def unique_rows(
    rows: Iterable[Row], place_of: Callable[[Row], str] | None = None
) -> tuple[DiskTable, list[tuple[Row, Row]]]:
    """Of rows (id, content, rising number, ...), the first of each id.

    An id with two contents is left out, and two rows that differ are returned for it, in the
    order of the file. Given `place_of`, it warns of rows that merely repeat another.
    """
    spool = ordered(rows)
    conflicts: dict[str, tuple[Row, Row]] = {}
    if spool.strictly_in_order:
        return DiskTable(spool), []
    repeats = Spool((row[2], row) for row in _repeats(spool, conflicts))
    if repeats and place_of:
        _, row = min(repeats, key=key_of)
        warn_of_repeats(row[0], place_of(row), len(repeats))
    table = DiskTable(next(own) for key, own in groupby(spool, key_of) if key not in conflicts)
    return table, sorted(conflicts.values(), key=lambda pair: pair[1][2])


def _repeats(rows: Spool, conflicts: dict[str, tuple[Row, Row]]) -> Iterator[Row]:
    """The rows that equal the first of their id. One that does not goes into `conflicts`."""
    first = None
    for row in rows:
        if first is None or row[0] != first[0]:
            first = row
        elif row[1] == first[1]:
            yield row
        else:
            conflicts.setdefault(row[0], (first, row))


def conflict_reason(key: str, first_place: str, second_line: int | str) -> str:
    return f"{CONFLICT} ({key!r} at {first_place} and {second_line})"


def warn_of_repeats(key: str, place: str, count: int) -> None:
    logger.warning(f"{place}: {key!r} is a duplicate entry and is used once ({count} in all).")


def strict_table(path: Path, rows: Iterable[Row] | None = None) -> DiskTable:
    """Read a table of any size in which no id may have two values.

    The value is the rest of the line; a line that holds only an id gives "". A caller that
    parts the lines in another way gives its `rows` of (id, value, line).
    """
    values, conflicts = scan_table(path, rows)
    for reason in conflicts.values():
        raise UserError(f"{reason}. Rename or delete one of the two lines.")
    return values


def read_table(path: Path) -> dict[str, str]:
    """The same in memory, in the order of the file."""
    return {key: value for key, value, _ in sorted(strict_table(path).rows, key=itemgetter(2))}


def sorted_rows(table: Mapping[str, Value]) -> Iterable[tuple[str, Value]]:
    """In the order of `LC_ALL=C sort`."""
    return table.items() if isinstance(table, DiskTable) else sorted(table.items())


def write_table(path: Path, table: Mapping[str, str]) -> None:
    """Write atomically, sorted by id."""
    write_rows(path, sorted_rows(table))


def write_rows(path: Path, rows: Iterable[tuple[str, str]]) -> None:
    with staged(path) as partial, partial.open("w", encoding="utf-8") as file:
        for batch in batched(rows, PAGE_ROWS):
            keys = [key for key, _ in batch]
            if " ".join(keys).split() != keys:
                key = next(key for key in keys if key.split() != [key])
                raise UserError(f"{path.name}: the id {key!r} is empty or holds whitespace.")
            # A line break inside a value would start a new entry.
            lines = [f"{key} {value}".replace("\n", " ") if value else key for key, value in batch]
            file.write("\n".join(lines).replace("\r", " ") + "\n")


def escaped(text: str) -> str:
    """As a value from which `unescaped` gives back all its whitespace."""
    is_tidy = text == " ".join(text.split()) and not text.startswith(_ESCAPED)
    return text if is_tidy else _ESCAPED + json.dumps(text)


def unescaped(value: str) -> str:
    return json.loads(value[1:]) if value.startswith(_ESCAPED) else value


def write_rejections(path: Path, rejections: Iterable[Rejection]) -> None:
    with staged(path) as partial, partial.open("w", -1, "utf-8", "backslashreplace") as file:
        for row in (Rejection._fields, *rejections):
            file.write("\t".join(re.sub(r"[\t\r\n\0]+", " ", cell) for cell in row) + "\n")


def read_rejections(path: Path) -> list[Rejection]:
    rejections = []
    for number, line in read_raw_lines(path):
        if number > 1 and line.strip():
            cells = line.rstrip("\n").split("\t", 2)
            if len(cells) != 3:
                raise UserError(f"{path}:{number}: expected an id, a file and a reason.")
            rejections.append(Rejection(*cells))
    return rejections


def add_rejections(path: Path, rejections: Iterable[Rejection]) -> None:
    listed = read_rejections(path) if path.exists() else []
    write_rejections(path, sorted({*listed, *rejections}))


def commonest_reason(rejections: Iterable[Rejection]) -> str:
    """A sentence giving the most frequent cause, with one example."""
    counts: Counter[str] = Counter()
    examples: dict[str, Rejection] = {}
    for rejection in rejections:
        cause = re.split(r" [(\[]", rejection.reason, maxsplit=1)[0]
        counts[cause] += 1
        examples.setdefault(cause, rejection)
    cause, count = counts.most_common(1)[0]
    return (
        f"The commonest reason ({count} of {counts.total()}): {cause}. "
        f"For example, {examples[cause].id}: {examples[cause].reason}"
    )
