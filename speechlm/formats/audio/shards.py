"""The audio files that lie inside tar, Parquet and Arrow shards.

Each thread keeps its place in the shard that it read last, so reading one in order is one pass.
"""

import gzip
import io
import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import soundfile

from speechlm.formats.audio.columnar import arrow_errors, open_columnar
from speechlm.formats.audio.decoding import open_bytes
from speechlm.formats.audio.locations import COLUMNAR, AudioError
from speechlm.text_files import BAD_GZIP

_BUFFER_BYTES = 1 << 20
_LOST = object()

_last = threading.local()


def _is_gzipped(path: Path | str) -> bool:
    with open_bytes(str(path)) as file:
        return file.read(2) == b"\x1f\x8b"


def open_tar(path: Path | str) -> IO[bytes]:
    """Its bytes, unpacked if it is gzipped."""
    return cast(IO[bytes], (gzip.open if _is_gzipped(path) else open)(path, "rb"))


class _Tar:
    def __init__(self, path: str) -> None:
        self._path, self._is_gzipped = path, _is_gzipped(path)
        self._sound_until: float = float("inf")
        # A mixture opens its track several times, and going back means unpacking anew.
        self._range, self._content = (-1, -1), b""
        self._open()

    def _open(self) -> None:
        from zlib_ng import gzip_ng, zlib_ng  # Only shards need it.

        # Faster than `open_tar`, but under tarfile it would lose what lies just before a cut.
        self._file: Any = (gzip_ng.open if self._is_gzipped else open)(self._path, "rb")
        self._errors: Any = (*BAD_GZIP, zlib_ng.error)
        self._position = 0

    def close(self) -> None:
        self._file.close()

    def read(self, offset: int, size: int) -> bytes:
        if (offset, size) == self._range:
            return self._content
        blocks, left = [], size
        if offset < self._sound_until:
            if self._is_gzipped and offset < self._position:  # zlib-ng garbles a seek backwards.
                self.close()
                self._open()
            self._position = offset + size
            try:
                self._file.seek(offset)
                # In blocks, since a damaged header may state any size. `read` would look ahead,
                # and could meet damage that is not this file's.
                while left and (block := self._file.read1(min(left, _BUFFER_BYTES))):
                    blocks.append(block)
                    left -= len(block)
            except self._errors:
                self._sound_until = offset
        if left:
            raise AudioError(f"the shard is damaged or cut off ({self._path}, at byte {offset})")
        self._range, self._content = (offset, size), b"".join(blocks)
        return self._content


class _Columnar:
    def __init__(self, path: str) -> None:
        self._path, self._file = path, open_columnar(path)
        self._firsts = [0, *accumulate(self._file.sizes)]
        self._width = len(self._file.schema) or 1
        self._cells: Iterator[Any] = iter(())
        self._chunk, self._row, self._cell = (-1, -1), -1, _LOST

    def close(self) -> None:
        self._cells = iter(())  # It refers back here, and would keep its pages until a collection.
        self._file.close()

    def read(self, row: int, column: int) -> bytes:
        group, (clip, column) = bisect_right(self._firsts, row) - 1, divmod(column, self._width)
        if (group, column) != self._chunk or row < self._row:
            self._chunk, self._row = (group, column), self._firsts[group] - 1
            self._cells = self._cells_of(group, column)
        while self._row < row:  # After damage, the rest of the row group is lost.
            self._row, self._cell = self._row + 1, next(self._cells, _LOST)
        if self._cell is _LOST:
            raise AudioError(f"the shard is damaged or cut off ({self._path}, at row {row + 1})")
        if not (content := _file_in(self._cell, clip)):
            raise AudioError(f"the row holds no audio ({self._path}, row {row + 1})")
        return content

    def _cells_of(self, group: int, column: int) -> Iterator[Any]:
        unreadable = arrow_errors()  # Not later: nothing can be imported as Python exits.
        try:
            names = [self._file.schema.names[column]]
            for batch in self._file.batches(group, names, self._file.clips_at_once(group)):
                yield from _values(batch.column(0))
        except unreadable:
            return


def _values(column: Any) -> Iterable[Any]:
    """Whole files are taken a batch at a time, which is much faster than cell by cell."""
    import pyarrow

    names = [field.name for field in column.type] if pyarrow.types.is_struct(column.type) else []
    if "bytes" in names and "array" not in names:
        return column.flatten()[names.index("bytes")].to_pylist()
    return column


def with_clips(value: Any, replace: Callable[[Any], Any]) -> Any:
    """A cell with something else for each of its clips, at any depth and in their order.

    Hugging Face stores a file as `bytes`, and decoded audio as `array` and `sampling_rate`.
    """
    if isinstance(value, list):
        return [with_clips(one, replace) for one in value]
    if not isinstance(value, dict):
        return replace(value) if isinstance(value, bytes) else value
    if "bytes" in value or value.keys() >= {"array", "sampling_rate"}:
        return replace(value)
    return {key: with_clips(one, replace) for key, one in value.items()}


def _file_in(cell: Any, number: int) -> bytes | None:
    clips: list[Any] = []
    with_clips(cell.as_py() if hasattr(cell, "as_py") else cell, clips.append)
    if not isinstance(value := clips[number] if number < len(clips) else None, dict):
        return value
    if value.get("bytes") or not (value.get("array") and value.get("sampling_rate")):
        return value.get("bytes")
    samples = np.array(value["array"], np.float32)
    soundfile.write(file := io.BytesIO(), samples, value["sampling_rate"], "FLOAT", format="WAV")
    return file.getvalue()


def read_from_shard(path: str, place: int, size: int, is_known: bool = False) -> bytes:
    """See `in_shard`. With `is_known`, the shard is taken to be as it was at the last read.

    A thread that reads ahead holds up the others with each system call.
    """
    is_columnar = path.lower().endswith(COLUMNAR)
    unreadable = arrow_errors() if is_columnar else (OSError,)
    last = getattr(_last, "key", None)
    try:
        if is_known and last and last[0] == path:
            return _last.shard.read(place, size)
        # A forked process would share the file's position.
        if last != (key := (path, os.stat(path).st_ctime_ns, os.getpid())):
            forget_shard()
            _last.shard, _last.key = (_Columnar if is_columnar else _Tar)(path), key
        return _last.shard.read(place, size)
    except unreadable as error:
        open_bytes(path).close()  # It names the cause if that is not in the content.
        raise AudioError(f"the shard is damaged or cut off ({path}: {error})") from error


def forget_shard() -> None:
    """Close this thread's shard. What failed in it is then read anew."""
    if shard := getattr(_last, "shard", None):
        shard.close()
    _last.key = _last.shard = None
