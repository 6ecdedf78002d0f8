"""Rows that may be too many to hold: SQLite keeps them in a temporary database, and sorts them.

Such a database lies in memory until it outgrows its cache, and then in a file without a name,
which not even a kill leaves behind.
"""

import os
import pickle
import sqlite3
import weakref
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, groupby, islice
from operator import itemgetter, le, lt
from pathlib import Path
from typing import Any, TypeVar

from speechlm.errors import UserError

PAGE_ROWS = 64
"""Rows are stored together, since one call of SQLite for each makes reading seven times slower."""
HELD_PAGES = 16
"""Fewer pages are not worth opening a database for."""
CACHE_KILOBYTES = 1000
SORT_KILOBYTES = 8000
SORTED_IN_MEMORY_BYTES = 32 << 20
_ROW_OVERHEAD_BYTES = 200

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
        self._size = 0
        self.bytes = 0
        """About how much memory the rows would take."""
        self.last_key: Any = None
        self.in_order = self.strictly_in_order = True
        pages = map(self._pack, batched(rows, PAGE_ROWS))
        self._held = list(islice(pages, HELD_PAGES))
        self._database = None
        if len(self._held) == HELD_PAGES:
            self._database = _database_of(chain(self._held, pages))
            self._held.clear()
            weakref.finalize(self, self._database.close)

    def _pack(self, page: list[Row]) -> tuple[Any, bytes]:
        if self.in_order:
            keys = [self.last_key] if self._size else []
            keys += map(key_of, page)
            self.strictly_in_order = self.strictly_in_order and all(map(lt, keys, keys[1:]))
            self.in_order = self.strictly_in_order or all(map(le, keys, keys[1:]))
        self._size += len(page)
        self.last_key = page[-1][0]
        packed = pickle.dumps(page)
        self.bytes += len(packed) + len(page) * _ROW_OVERHEAD_BYTES
        return _sortable(self.last_key), packed

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Row]:
        return chain.from_iterable(self._pages())

    def _pages(self) -> Iterator[list[Row]]:
        query = "SELECT * FROM pages ORDER BY rowid"
        for _, page in self._database.execute(query) if self._database else self._held:
            yield pickle.loads(page)

    def page_at(self, key: Any) -> list[Row]:
        """Of rows that are in order, the page where `key`, which is `last_key` at most, belongs."""
        if self._database:
            query = "SELECT * FROM pages WHERE last_key >= ? ORDER BY last_key LIMIT 1"
            _, page = self._database.execute(query, [_sortable(key)]).fetchone()
        else:
            _, page = self._held[bisect_left(self._held, _sortable(key), key=key_of)]
        return pickle.loads(page)


def _database_of(pages: Iterable[tuple[Any, bytes]]) -> sqlite3.Connection:
    database = _temporary_database(CACHE_KILOBYTES)
    with _reporting_full_disk():
        database.execute("CREATE TABLE pages (last_key, rows)")
        database.executemany("INSERT INTO pages VALUES (?, ?)", pages)
        database.execute("CREATE INDEX by_key ON pages (last_key)")
    return database


def ordered(rows: Iterable[Row]) -> Spool:
    """The rows sorted by key, as Python sorts. Rows with equal keys keep their order."""
    spool = rows if isinstance(rows, Spool) else Spool(rows)
    if spool.in_order:
        return spool
    if spool.bytes < SORTED_IN_MEMORY_BYTES:
        return Spool(sorted(spool, key=key_of))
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


def with_shared_key(rows: Iterable[Row]) -> Iterator[Row]:
    """Of rows in order, those that are not alone with their key."""
    for _, own in groupby(rows, key_of):
        if len(head := list(islice(own, 2))) == 2:
            yield from chain(head, own)  # noqa: B031
