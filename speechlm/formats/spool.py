"""Rows that may be too many to hold: kept in a temporary file, and sorted there."""

import heapq
import marshal
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import chain, islice, pairwise
from operator import itemgetter, le, lt
from pathlib import Path
from typing import IO, Any, TypeVar

from speechlm.errors import UserError

PAGE_ROWS = 512
MEMORY_BYTES = 1 << 20
"""A spool no larger than this never reaches the disk."""
RUN_BYTES = 32 << 20
"""About how much memory a sort takes."""
MERGED_RUNS = 32
_ROW_OVERHEAD_BYTES = 200

Row = tuple[Any, ...]
"""A plain tuple of built-in values. The first is its key."""
Item = TypeVar("Item")

key_of = itemgetter(0)
_folder: ContextVar[str | None] = ContextVar("folder", default=None)


@contextmanager
def spilling_near(output: Path | None) -> Iterator[None]:
    """Put new spools on the disk of `output`, since $TMPDIR is often small or held in memory."""
    folder = _folder.get()
    if output is not None:
        output = output.absolute()
        folder = str(next(filter(os.path.isdir, (output, *output.parents))))
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


class Spool:
    """Rows to read any number of times. Their file has no name, so not even a kill leaves it."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._folder = _folder.get()
        self._file = tempfile.SpooledTemporaryFile(MEMORY_BYTES, dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, _discard, self._file)
        self._offsets, self._size = array("q", [0]), 0
        self.page_keys: list[Any] = []
        """The first key of each page."""
        self.in_order = self.strictly_in_order = True
        keys: list[Any] = []
        for page in batched(rows, PAGE_ROWS):
            self._append(page)
            if self.in_order:
                keys = [*keys[-1:], *map(key_of, page)]
                self.strictly_in_order = self.strictly_in_order and all(map(lt, keys, keys[1:]))
                self.in_order = self.strictly_in_order or all(map(le, keys, keys[1:]))

    def _append(self, page: list[Row]) -> None:
        try:
            written = self._file.write(marshal.dumps(page))
            self._file.flush()
        except OSError as error:
            remedy = "" if self._folder else ", or set TMPDIR to another folder"
            raise UserError(
                f"a temporary file in {self._folder or tempfile.gettempdir()} cannot be written: "
                f"{error.strerror}. Make room there{remedy}."
            ) from error
        self._offsets.append(self._offsets[-1] + written)
        self.page_keys.append(page[0][0])
        self._size += len(page)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Row]:
        return self.rows(0, len(self.page_keys))

    def rows(self, first_page: int, end_page: int) -> Iterator[Row]:
        return chain.from_iterable(map(self.page, range(first_page, end_page)))

    def page(self, number: int) -> list[Row]:
        start, end = self._offsets[number : number + 2]
        self._file.seek(start)
        return marshal.loads(self._file.read(end - start))

    def runs(self) -> list[int]:
        """The page numbers that divide it into parts which fit in memory, with both ends."""
        bounds, held = [0], 0
        for number, (start, end) in enumerate(pairwise(self._offsets)):
            if held >= RUN_BYTES:
                bounds.append(number)
                held = 0
            held += end - start + PAGE_ROWS * _ROW_OVERHEAD_BYTES
        return [*bounds, len(self.page_keys)]


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, closing tries the failed write again.
        file.close()


def ordered(rows: Iterable[Row]) -> Spool:
    """An external merge sort by key. Rows with equal keys keep their order."""
    spool = Spool(rows)
    if spool.in_order:
        return spool
    # Every page but the last is full, so a run covers the same pages after each pass.
    bounds = spool.runs()
    runs = [spool.rows(*pages) for pages in pairwise(bounds)]
    spool = Spool(chain.from_iterable(sorted(run, key=key_of) for run in runs))
    while not spool.in_order:
        runs = [spool.rows(*pages) for pages in pairwise(bounds)]
        spool = Spool(chain.from_iterable(map(merged, batched(runs, MERGED_RUNS))))
        bounds = [*bounds[:-1:MERGED_RUNS], bounds[-1]]
    return spool


def merged(parts: Iterable[Iterable[Row]]) -> Iterator[Row]:
    """Merge rows that are in order. Among equal keys, earlier parts come first."""
    return iter(heapq.merge(*parts, key=key_of))
