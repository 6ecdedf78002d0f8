"""Reading parts of a table that stage 2 wrote, which may be too large to hold."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.audio.commands import check_commands
from speechlm.formats.audio.locations import Resolver, started_from
from speechlm.formats.datadir import has_segments, parse_segment, recording_of

_STRIDE = 32
_BLOCK_BYTES = 1 << 20
_SEEKABLE = ".wav", ".flac", ".sph"

Runs = Iterable[tuple[int, int]]
"""Pairs of `first` and `last`, as `rows` takes them."""


class SortedTable(Mapping[str, str]):
    """A file from `write_table`. All that it keeps is where every 32nd line starts."""

    def __init__(self, path: Path) -> None:
        self.path, self._size = path, 0
        marks, position = [np.zeros(1, np.int64)], 0
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
                marks.append(position + 1 + ends[(-self._size - 1) % _STRIDE :: _STRIDE])
                self._size += len(ends)
                position += len(block)
        self._marks = np.concatenate(marks)
        # Every search starts at the same marks, and searches for neighbours end at them too.
        self._key_at = lru_cache(4096)(lambda mark: next(self.rows(mark * _STRIDE))[0])

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[str]:
        return (key for key, _ in self.rows())

    def __getitem__(self, key: str) -> str:
        marks = range(-(-self._size // _STRIDE))
        first = max(bisect.bisect_right(marks, key, key=self._key_at) - 1, 0) * _STRIDE
        return dict(self.rows(first, first + _STRIDE))[key]

    def rows(self, first: int = 0, last: int | None = None) -> Iterator[tuple[str, str]]:
        """The id and value of lines `first` to `last`, counted from 0."""
        mark, skipped = divmod(first, _STRIDE)
        stop = None if last is None else last - first + skipped
        with self.path.open("rb") as file:
            file.seek(self._marks[mark])
            for line in itertools.islice(file, skipped, stop):
                try:
                    key, _, value = line.decode().partition(" ")
                except UnicodeError:
                    raise _damaged(self.path, "it is not UTF-8") from None
                yield key.rstrip(), value.strip()

    def shards(self, count: int) -> list[Runs]:
        edges = (len(self) * shard // count for shard in range(count + 1))
        return [[pair] for pair in itertools.pairwise(edges)]


class SortedAudioTable:
    """Each utterance's audio. Relative paths start at `root`, or else at the working directory."""

    def __init__(self, directory: Path, name: str, root: Path | None = None) -> None:
        check_commands(directory / name)
        self._root, self._resolver = root, Resolver.for_index(directory, root)
        self._recordings = self.index = SortedTable(directory / name)
        if has_segments(directory, name):
            self.index = SortedTable(directory / "segments")

    def __len__(self) -> int:
        return len(self.index)

    def rows(self, first: int = 0, last: int | None = None) -> Iterator[tuple[str, AudioSource]]:
        recording: dict[str, str] = {}  # The last one, since its segments are usually together.
        for key, value in self.index.rows(first, last):
            if self.index is self._recordings:
                yield key, AudioSource(self._resolve(value))
                continue
            name = value.partition(" ")[0]
            if name not in recording and (location := self._recordings.get(name)):
                recording = {name: self._resolve(location)}
            try:
                yield key, parse_segment(value, recording)
            except AudioError as error:
                raise _damaged(self.index.path, f"{key}: {error}") from None

    def _resolve(self, location: str) -> str:
        return started_from(self._root, self._resolver.resolve(location))

    def shards(self, count: int) -> list[Runs]:
        """About equal parts. Segments of a recording that cannot be read in parts stay together."""
        whole = {}
        if self.index is not self._recordings:
            whole = {
                name: location
                for name, location in self._recordings.rows()
                if not location.lower().endswith(_SEEKABLE)
            }
        if not whole:
            return self.index.shards(count)
        firsts: dict[str, int] = {}
        locations = (whole.get(recording_of(value)) for _, value in self.index.rows())
        groups = np.fromiter(
            (firsts.setdefault(one, row) if one else row for row, one in enumerate(locations)), int
        )
        order = np.argsort(groups, kind="stable")
        groups = groups[order]
        edges = np.searchsorted(groups, groups[len(groups) * np.arange(1, count) // count])
        return [_runs(rows) for rows in np.split(order, edges)]


def _runs(rows: np.ndarray) -> Runs:
    """Consecutive rows as one pair."""
    if len(rows) == 0:
        return []
    breaks = np.flatnonzero(np.diff(rows) != 1)
    return np.column_stack([rows[np.r_[0, breaks + 1]], rows[np.r_[breaks, -1]] + 1])


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is damaged ({cause}). Delete its folder and run stage 2 again.")
