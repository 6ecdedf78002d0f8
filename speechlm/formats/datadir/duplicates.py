"""Ids that occur twice: used once if the content is the same, and set aside if it is not."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from speechlm.formats.disk_table import DiskTable
from speechlm.formats.spool import Row, Spool, key_of, ordered


class Conflict(NamedTuple):
    first: Row
    second: Row
    last: Row
    """Like `second`, a row whose content is not that of `first`."""


@dataclass
class Duplicates:
    conflicts: list[Conflict] = field(default_factory=list)
    """In the order of their `second` rows."""
    first_repeat: Row | None = None
    repeats: int = 0


def without_duplicates(rows: Iterable[Row]) -> tuple[DiskTable, Duplicates]:
    """The first row of each id that has no conflict. Rows are (id, content, rising number, ...)."""
    spool, found = ordered(rows), Duplicates()
    if not spool.strictly_in_order:
        spool = Spool(_sound_rows(spool, found))
        found.conflicts.sort(key=lambda conflict: conflict.second[2])
    return DiskTable(spool), found


def _sound_rows(rows: Iterable[Row], found: Duplicates) -> Iterator[Row]:
    for _, group in groupby(rows, key_of):
        first, conflict = next(group), None
        for row in group:  # noqa: B031
            if row[1] != first[1]:
                conflict = Conflict(first, conflict.second if conflict else row, row)
                continue
            found.repeats += 1
            if found.first_repeat is None or row[2] < found.first_repeat[2]:
                found.first_repeat = row
        if conflict:
            found.conflicts.append(conflict)
        else:
            yield first
