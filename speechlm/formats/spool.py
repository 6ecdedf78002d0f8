"""Rows that may be too many to hold: SQLite keeps them in a temporary database, and sorts them.

Such a database lies in memory until it outgrows its cache, and then in a file without a name,
which not even a kill leaves behind.
"""

import os
import pickle
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from operator import itemgetter, le, lt
from pathlib import Path
from typing import Any, TypeVar

from speechlm.errors import UserError

PAGE_ROWS = 32
"""Rows are stored together, since one call of SQLite for each makes reading seven times slower."""
CACHE_KILOBYTES = 1000
SORT_KILOBYTES = 8000

Row = tuple[Any, ...]
"""Its first field is its key: a string, bytes or a number."""
Item = TypeVar("Item")

key_of = itemgetter(0)


@contextmanager
def spilling_near(output: Path | None) -> Iterator[None]:
    """Put temporary files on the disk of `output`, since $TMPDIR is often small or in memory."""
    folders = [output.absolute(), *output.absolute().parents] if output else []
    with closing(sqlite3.connect("")) as database:
        # The setting holds for the whole process.
        (before,) = database.execute("PRAGMA temp_store_directory").fetchone() or ("",)
        _spill_to(database, next(filter(_can_spill_to, map(str, folders)), before))
        try:
            yield
        finally:
            _spill_to(database, before if _can_spill_to(before) else "")


def _can_spill_to(folder: str) -> bool:
    # SQLite takes only names that are UTF-8.
    return folder.isprintable() and os.path.isdir(folder) and os.access(folder, os.W_OK)


def _spill_to(database: sqlite3.Connection, folder: str) -> None:
    quoted = folder.replace("'", "''")
    database.execute(f"PRAGMA temp_store_directory = '{quoted}'")


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


class Spool:
    """Rows to read any number of times, in the order in which they came."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._database = _temporary_database(CACHE_KILOBYTES)
        weakref.finalize(self, self._database.close)
        self._size = 0
        self.last_key: Any = None
        self.in_order = self.strictly_in_order = True
        with _reporting_full_disk():
            self._database.execute("CREATE TABLE pages (last_key, rows)")
            self._database.executemany("INSERT INTO pages VALUES (?, ?)", self._packed(rows))
            if self.in_order:
                self._database.execute("CREATE INDEX by_key ON pages (last_key)")

    def _packed(self, rows: Iterable[Row]) -> Iterator[tuple[Any, bytes]]:
        keys: list[Any] = []
        for page in batched(rows, PAGE_ROWS):
            self._size += len(page)
            self.last_key = page[-1][0]
            if self.in_order:
                keys = [*keys[-1:], *map(key_of, page)]
                self.strictly_in_order = self.strictly_in_order and all(map(lt, keys, keys[1:]))
                self.in_order = self.strictly_in_order or all(map(le, keys, keys[1:]))
            yield _sortable(self.last_key), pickle.dumps(page)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Row]:
        return chain.from_iterable(self._pages())

    def _pages(self) -> Iterator[list[Row]]:
        for (page,) in self._database.execute("SELECT rows FROM pages ORDER BY rowid"):
            yield pickle.loads(page)

    def page_at(self, key: Any) -> list[Row]:
        """Of rows that are in order, the page where `key` belongs. It is `last_key` at most."""
        query = "SELECT rows FROM pages WHERE last_key >= ? ORDER BY last_key LIMIT 1"
        (page,) = self._database.execute(query, [_sortable(key)]).fetchone()
        return pickle.loads(page)


def ordered(rows: Iterable[Row]) -> Spool:
    """The rows sorted by key, as Python sorts. Rows with equal keys keep their order."""
    spool = rows if isinstance(rows, Spool) else Spool(rows)
    if spool.in_order:
        return spool
    with closing(_temporary_database(SORT_KILOBYTES)) as database, _reporting_full_disk():
        database.execute("CREATE TABLE rows (key, row)")
        packed = ((_sortable(row[0]), pickle.dumps(row)) for row in spool)
        database.executemany("INSERT INTO rows VALUES (?, ?)", packed)
        found = database.execute("SELECT row FROM rows ORDER BY key, rowid")
        return Spool(pickle.loads(row) for (row,) in found)


def _sortable(key: Any) -> Any:
    # A file name that is not UTF-8 holds surrogates, which SQLite does not take as text.
    return key.encode("utf-8", "surrogatepass") if isinstance(key, str) else key


def _temporary_database(cache_kilobytes: int) -> sqlite3.Connection:
    database = sqlite3.connect("", check_same_thread=False)
    database.execute("PRAGMA journal_mode = OFF")
    database.execute(f"PRAGMA cache_size = -{cache_kilobytes}")
    return database


@contextmanager
def _reporting_full_disk() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise UserError(
            f"a temporary file cannot be written: {error}. Make room on the disk of the output "
            "folder or, for a command that has none, set TMPDIR to another folder."
        ) from error
