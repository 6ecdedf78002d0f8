"""Parquet and Arrow files behind one interface: a schema, and groups of rows."""

import mmap
import os
import resource
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from speechlm.formats.audio.locations import ARROW

_BUFFER_BYTES = 1 << 20
_BATCH_BYTES, _BATCH_ROWS = 4 << 20, 32
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def arrow_errors() -> tuple[type[Exception], ...]:
    import pyarrow

    return pyarrow.ArrowException, OSError, ValueError, OverflowError, IndexError


class ColumnarFile(ABC):
    schema: Any
    sizes: list[int]
    """The rows of each group."""
    is_whole = True
    """If not, an unknown number of rows is lost after those groups."""

    @abstractmethod
    def batches(self, group: int, columns: list[str], rows: int) -> Iterator[Any]:
        """Of at most `rows` each. `audio.path` is that part of a struct, without the others."""

    @abstractmethod
    def may_lack_bytes(self, column: str) -> bool:
        """Whether a row of this struct may have no `bytes`, without reading them."""

    @abstractmethod
    def close(self) -> None: ...

    def clips_at_once(self, group: int) -> int:
        """Each batch takes the interpreter from the thread that tokenizes."""
        return _BATCH_ROWS


def open_columnar(path: Path | str) -> ColumnarFile:
    return (ArrowFile if str(path).lower().endswith(ARROW) else ParquetFile)(path)


class ParquetFile(ColumnarFile):
    def __init__(self, path: Path | str) -> None:
        import pyarrow.parquet

        # Without the buffer a whole row group is loaded, which may be the whole file.
        self._file = pyarrow.parquet.ParquetFile(
            path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        self.schema, footer = self._file.schema_arrow, self._file.metadata
        self._groups = list(map(footer.row_group, range(footer.num_row_groups)))
        self.sizes = [group.num_rows for group in self._groups]
        # pyarrow believes a damaged count: rows would vanish, or get the audio of others.
        if sum(self.sizes) != footer.num_rows:
            self.close()
            raise ValueError("the counts of rows in its footer disagree")

    def batches(self, group: int, columns: list[str], rows: int) -> Iterator[Any]:
        return self._file.iter_batches(rows, [group], columns, use_threads=False)

    def may_lack_bytes(self, column: str) -> bool:
        # A child reads the footer's statistics, since pyarrow aborts the process on damaged ones.
        if child := os.fork():
            return os.waitpid(child, 0)[1] != 0
        try:
            os.close(2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            chunks = (group.column(n) for group in self._groups for n in range(group.num_columns))
            own = (one for one in chunks if one.path_in_schema == f"{column}.bytes")
            os._exit(any(one.statistics.null_count != 0 for one in own))
        finally:
            os._exit(1)

    def close(self) -> None:
        self._file.close()

    def clips_at_once(self, group: int) -> int:
        size = max(self._groups[group].total_byte_size, _BATCH_BYTES)
        # That size counts a file that repeats only once.
        return min(1 + self.sizes[group] * _BATCH_BYTES // size, _BATCH_ROWS)


class ArrowFile(ColumnarFile):
    """Each record batch is a group. The file is mapped, so only the columns in use are read."""

    def __init__(self, path: Path | str) -> None:
        with open(path, "rb") as file:  # Private, as a mounted bucket may allow no other.
            self._map = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
        self._rewind()
        _require_names(list(self.schema))
        self.sizes, self.is_whole = [], False
        with suppress(*arrow_errors()):
            for batch in self._rest:
                batch.validate()
                self.sizes.append(batch.num_rows)
            self.is_whole = True
        self._rewind()

    def _rewind(self) -> None:
        self._rest, self._next = _record_batches(self._map), 0
        self.schema = next(self._rest)

    def _batch(self, group: int) -> Any:
        if group >= len(self.sizes):
            raise IndexError("it ends too early")
        if group < self._next:
            self._rewind()
        while self._next <= group:
            batch, self._next = next(self._rest), self._next + 1
        return batch

    def batches(self, group: int, columns: list[str], rows: int) -> Iterator[Any]:
        import pyarrow

        batch, chosen = self._batch(group), {}
        for name in columns:
            column, _, part = (name, "", "") if name in self.schema.names else name.rpartition(".")
            chosen[column] = cells = batch.column(column)
            if part:
                parts = [cells.field(part)], [part]
                chosen[column] = pyarrow.StructArray.from_arrays(*parts, mask=cells.is_null())
        batch = pyarrow.record_batch(chosen)
        batch.validate(full=True)  # A damaged offset would crash the process.
        return (batch.slice(start, rows) for start in range(0, batch.num_rows, rows))

    def may_lack_bytes(self, column: str) -> bool:
        structs = (self._batch(group).column(column) for group in range(len(self.sizes)))
        is_there = self.schema.field(column).type.get_field_index("bytes") >= 0
        return is_there and any(one.null_count or one.field("bytes").null_count for one in structs)

    def close(self) -> None:
        del self._rest, self._map  # The map is closed with the last batch that points into it.


def _record_batches(content: mmap.mmap) -> Iterator[Any]:
    """The schema, and then the batches, of either of Arrow's two formats."""
    import pyarrow

    source = pyarrow.BufferReader(pyarrow.py_buffer(content))
    if is_stream := content[:6] != b"ARROW1":
        batches = reader = pyarrow.ipc.open_stream(source)
    else:
        reader = pyarrow.ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    yield reader.schema
    for batch in batches:
        yield batch
        content.madvise(mmap.MADV_DONTNEED)  # Or the process would grow by the whole file.
    # pyarrow takes a cut between two batches, or zeros there, for the end.
    if is_stream and (source.tell() < len(content) or content[-8:] != _END_OF_STREAM):
        raise ValueError("it ends too early")


def _require_names(fields: list[Any]) -> None:
    """pyarrow meets a damaged name only where that is used."""
    if len({field.name for field in fields}) < len(fields):
        raise ValueError("two columns have one name")
    for kind in (field.type for field in fields):
        _require_names(list(map(kind.field, range(kind.num_fields))))
