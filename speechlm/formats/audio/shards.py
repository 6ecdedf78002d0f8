"""The audio files that lie inside tar and Parquet shards.

Each thread keeps its place in the shard that it read last, so reading one in order is one pass.
"""

import gzip
import io
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import soundfile

from speechlm.formats.audio.decoding import open_bytes
from speechlm.formats.audio.locations import PARQUET, AudioError
from speechlm.text_files import BAD_GZIP

_BUFFER_BYTES = 1 << 20
_ROWS_AT_ONCE = 8

_last = threading.local()


def open_tar(path: Path | str) -> IO[bytes]:
    """Its bytes, unpacked if it is gzipped."""
    with open_bytes(str(path)) as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], (gzip.open if is_packed else open)(path, "rb"))


def open_parquet(path: Path | str) -> Any:
    import pyarrow.parquet

    # Otherwise a whole row group is loaded, which may be the whole file.
    return pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def parquet_errors() -> tuple[type[Exception], ...]:
    import pyarrow

    return pyarrow.ArrowException, OSError, ValueError, OverflowError, IndexError


class _Tar:
    def __init__(self, path: str) -> None:
        self._path, self._file = path, open_tar(path)
        self.close = self._file.close
        self._sound_until: float = float("inf")

    def read(self, offset: int, size: int) -> bytes:
        blocks, left = [], size
        if offset < self._sound_until:
            try:
                self._file.seek(offset)
                # In blocks, since a damaged header may state any size.
                while block := self._file.read(min(left, _BUFFER_BYTES)):
                    blocks.append(block)
                    left -= len(block)
            except BAD_GZIP:
                self._sound_until = offset
                self._file.seek(0)
        if left:
            raise AudioError(f"the shard is damaged or cut off ({self._path}, at byte {offset})")
        return b"".join(blocks)


class _Parquet:
    def __init__(self, path: str) -> None:
        self._path, self._file = path, open_parquet(path)
        self.close, metadata = self._file.close, self._file.metadata
        sizes = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
        self._firsts = np.cumsum([0, *sizes])
        self._cells: Iterator[Any] = iter(())
        self._chunk, self._row, self._cell = (-1, -1), -1, None

    def read(self, row: int, column: int) -> bytes:
        group = int(np.searchsorted(self._firsts, row, "right")) - 1
        if (group, column) != self._chunk or row < self._row:
            self._chunk, self._row = (group, column), int(self._firsts[group]) - 1
            self._cells = self._cells_of(group, column)
        while self._row < row:  # After damage, the rest of the row group is None.
            self._row, self._cell = self._row + 1, next(self._cells, None)
        if self._cell is None:
            raise AudioError(f"the shard is damaged or cut off ({self._path}, at row {row + 1})")
        if not (content := _file_in(self._cell)):
            raise AudioError(f"the row holds no audio ({self._path}, row {row + 1})")
        return content

    def _cells_of(self, group: int, column: int) -> Iterator[Any]:
        unreadable = parquet_errors()  # Not later: nothing can be imported as Python exits.
        try:
            names = [self._file.schema_arrow.names[column]]
            for batch in self._file.iter_batches(_ROWS_AT_ONCE, [group], names, use_threads=False):
                yield from batch.column(0)
        except unreadable:
            return


def _file_in(cell: Any) -> bytes | None:
    """Hugging Face stores a file as `bytes`, and decoded audio as `array` and `sampling_rate`."""
    value = cell.as_py()
    if not isinstance(value, dict):
        return value if isinstance(value, bytes) else None
    if value.get("bytes") or not (value.get("array") and value.get("sampling_rate")):
        return value.get("bytes")
    samples = np.array(value["array"], np.float32)
    soundfile.write(file := io.BytesIO(), samples, value["sampling_rate"], "FLOAT", format="WAV")
    return file.getvalue()


def read_from_shard(path: str, place: int, size: int) -> bytes:
    """See `in_shard`."""
    is_parquet = path.lower().endswith(PARQUET)
    unreadable = parquet_errors() if is_parquet else (OSError,)
    try:
        # A forked process would share the file's position.
        if getattr(_last, "key", None) != (key := (path, os.stat(path).st_ctime_ns, os.getpid())):
            forget_shard()
            _last.shard, _last.key = (_Parquet if is_parquet else _Tar)(path), key
        return _last.shard.read(place, size)
    except unreadable as error:
        open_bytes(path).close()  # It names the cause if that is not in the content.
        raise AudioError(f"the shard is damaged or cut off ({path}: {error})") from error


def forget_shard() -> None:
    """Close this thread's shard. What failed in it is then read anew."""
    if shard := getattr(_last, "shard", None):
        shard.close()
    _last.key = _last.shard = None
