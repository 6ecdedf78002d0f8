"""Reading chosen lines of a table that stage 2 wrote, which may be too large to hold."""

from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.audio.commands import check_commands
from speechlm.formats.audio.locations import (
    is_stream,
    parts_of,
    place_in_shard,
    shard_of,
    started_from,
)
from speechlm.formats.audio.resolver import Resolver
from speechlm.formats.datadir import TEXT_TURNS, has_segments, parse_segment, recording_of
from speechlm.formats.datadir.tables import unescaped
from speechlm.formats.disk_table import DiskTable

_STRIDE = 32
_BLOCK_BYTES = 1 << 20
_SEEKABLE = ".wav", ".flac", ".sph"


class SortedTable:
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

    def __len__(self) -> int:
        return self._size

    def rows(self, numbers: Iterable[int] | None = None) -> Iterator[tuple[str, str]]:
        """The id and value of these lines, counted from 0, or of all."""
        following, is_escaped = 0, self.path.name == TEXT_TURNS
        with self.path.open("rb") as file:
            for number in range(len(self)) if numbers is None else numbers:
                skipped = 0
                if number != following:
                    mark, skipped = divmod(number, _STRIDE)
                    file.seek(self._marks[mark])
                following = number + 1
                try:
                    key, _, value = next(islice(file, skipped, None)).decode().partition(" ")
                except UnicodeError:
                    raise _damaged(self.path, "it is not UTF-8") from None
                yield key.rstrip(), unescaped(value.strip()) if is_escaped else value.strip()

    def shards(self, count: int) -> list[Iterable[int]]:
        """The numbers of the lines, in about equal parts."""
        edges = (len(self) * shard // count for shard in range(count + 1))
        return [range(first, last) for first, last in pairwise(edges)]


class SortedAudioTable:
    """Each utterance's audio. Relative paths start at `root`, or else at the working directory."""

    def __init__(self, directory: Path, name: str, root: Path | None = None) -> None:
        check_commands(directory / name)
        self.index = SortedTable(directory / name)
        self._root, self._resolver = root, Resolver.for_index(directory, root)
        self._recordings = None
        if has_segments(directory, name):
            self._recordings = DiskTable((key, self._resolve(v)) for key, v in self.index.rows())
            self.index = SortedTable(directory / "segments")

    def __len__(self) -> int:
        return len(self.index)

    def rows(self, numbers: Iterable[int] | None = None) -> Iterator[tuple[str, AudioSource]]:
        for key, value in self.index.rows(numbers):
            if self._recordings is None:
                yield key, AudioSource(self._resolve(value))
                continue
            try:
                yield key, parse_segment(value, self._recordings)
            except AudioError as error:
                raise _damaged(self.index.path, f"{key}: {error}") from None

    def _resolve(self, location: str) -> str:
        return started_from(self._root, self._resolver.resolve(location))

    def shards(self, count: int) -> list[Iterable[int]]:
        """About equal parts, each of which reads its audio in the order in which that lies.

        A recording or a shard that cannot be read in parts stays together.
        """
        if self._recordings:
            is_plain = all(path.lower().endswith(_SEEKABLE) for path in self._recordings.values())
        else:  # A sample will do, since only speed depends on it.
            sample = self.index.rows(range(0, len(self), 1 + len(self) // 100))
            is_plain = not any(shard_of(parts_of(location)[0]) for _, location in sample)
        if is_plain:
            return self.index.shards(count)
        places = np.fromiter(self._places(), [("group", "i4"), ("at", "i8"), ("may_cut", "?")])
        order = np.lexsort((places["at"], places["group"]))
        edges, groups = len(order) * np.arange(1, count) // count, places["group"][order]
        starts = np.searchsorted(groups, groups[edges])
        return list(np.split(order, np.where(places["may_cut"][order[edges]], edges, starts)))

    def _places(self) -> Iterator[tuple[int, int, bool]]:
        """For each row: the first row in the same file, its place there, and if that can seek."""
        firsts: dict[str, int] = {}
        for row, (_, value) in enumerate(self.index.rows()):
            location = self._recordings.get(recording_of(value), "") if self._recordings else value
            if found := place_in_shard(parts_of(location)[0]):
                yield firsts.setdefault(found[0], row), found[1], not is_stream(found[0])
            elif self._recordings and not location.lower().endswith(_SEEKABLE):
                yield firsts.setdefault(location, row), 0, False
            else:
                yield row, 0, True


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is damaged ({cause}). Delete its folder and run stage 2 again.")
