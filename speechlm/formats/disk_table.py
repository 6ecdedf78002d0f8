"""A read-only mapping and a set of strings that lie in a spool, sorted."""

import heapq
from collections import deque
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from itertools import groupby
from operator import eq, itemgetter
from typing import Any

from speechlm.formats.spool import Row, Spool, key_of, ordered

_item_of = itemgetter(0, 1)


class DiskTable(Mapping[str, Any]):
    """Like `dict(rows)`, but sorted. Fields after a row's key and value are kept in `rows`.

    It holds one page, so looking keys up in ascending order is the quickest.
    """

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.rows = ordered(rows)
        if not self.rows.strictly_in_order:
            self.rows = Spool(deque(own, maxlen=1)[0] for _, own in groupby(self.rows, key_of))
        self._page: dict[str, Any] = {}
        self._covered: tuple[str, str] | None = None
        """The first and last key for which `_page` has the answer."""

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[str]:
        return map(key_of, self.rows)

    def __getitem__(self, key: str) -> Any:
        is_covered = self._covered and self._covered[0] <= key <= self._covered[1]
        if not is_covered and self.rows and key <= self.rows.last_key:
            page = self.rows.page_at(key)
            self._page = dict(map(_item_of, page))
            self._covered = min(key, page[0][0]), page[-1][0]
        return self._page[key]

    def keys(self) -> "DiskSet":
        return DiskSet(self)

    def items(self) -> ItemsView[str, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)


def grouped(rows: Iterable[Row]) -> DiskTable:
    """For each key, the list of its values in the order given."""
    by_key = groupby(ordered(rows), key_of)
    return DiskTable((key, [value for _, value in own]) for key, own in by_key)


class DiskSet(KeysView[str]):
    """A table's keys. What the set operators make of it lies on the disk too."""

    _mapping: DiskTable

    @classmethod
    def of(cls, keys: Iterable[str]) -> "DiskSet":
        if isinstance(keys, DiskTable):
            return cls(keys)
        if isinstance(keys, cls):
            return keys
        return cls(DiskTable((key, None) for key, _ in groupby(keys)))

    _from_iterable: Any = of

    def __iter__(self) -> Iterator[str]:
        return iter(self._mapping)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DiskSet):
            return super().__eq__(other)
        return len(self) == len(other) and all(map(eq, self, other))

    def union(self, *others: Iterable[str]) -> "DiskSet":
        # The tables of a sound directory have the same keys, and then nothing is written.
        sets = [keys for keys in (self, *map(self.of, others)) if keys] or [self]
        if all(keys == sets[0] for keys in sets[1:]):
            return sets[0]
        return self.of(heapq.merge(*sets))

    def difference(self, other: Iterable[str]) -> "DiskSet":
        unwanted = DiskSet.of(other)._mapping
        return self.of(key for key in self if key not in unwanted) if unwanted else self


class _Items(ItemsView[str, Any]):
    _mapping: DiskTable

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return map(_item_of, self._mapping.rows)


class _Values(ValuesView[Any]):
    _mapping: DiskTable

    def __iter__(self) -> Iterator[Any]:
        return map(itemgetter(1), self._mapping.rows)
