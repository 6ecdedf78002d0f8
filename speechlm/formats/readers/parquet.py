"""Parquet files, as Hugging Face's datasets are stored. Listing them decodes no audio."""

import json
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from posixpath import abspath, basename, splitext
from typing import Any
from urllib.parse import unquote

from speechlm.errors import UserError
from speechlm.formats.audio.locations import in_shard
from speechlm.formats.audio.shards import open_parquet, parquet_errors, row_group_sizes, with_clips
from speechlm.formats.datadir.messages import content_fields
from speechlm.formats.readers.columns import log_fates
from speechlm.formats.readers.embedded import Kind, Sample, is_conversation, lost
from speechlm.formats.readers.fields import match_fields, usual_names
from speechlm.storage import digest
from speechlm.text_files import note_input

_ROWS_AT_ONCE = 512
_BINARY = "binary", "large_binary", "binary_view"
_INDEX_COLUMN = "start_byte_offset"
"""Of omniio's index, which a dataset JSON names."""


def _parts(kind: Any) -> list[str]:
    return [part.name for part in kind] if str(kind).startswith("struct") else []


def _holds_audio(field: Any) -> bool:
    parts = set(_parts(field.type))
    if "bytes" in parts or str(field.type) in _BINARY:
        return not {"image", "img", "video"} & set(field.name.lower().split("_"))
    return {"array", "sampling_rate"} <= parts


def _is_plain(kind: Any) -> bool:
    """Not features or pictures, which would fill a table with numbers."""
    if _parts(kind):
        return all(_is_plain(part.type) for part in kind)
    if kind.num_fields:
        return str(kind.field(0).type) in ("string", "large_string")
    return "binary" not in str(kind)


def _schema(path: Path) -> Any:
    """None if the file is damaged. Strings that were stored as bare bytes count as strings."""
    import pyarrow

    note_input(path)
    try:
        with open_parquet(path) as file:
            schema = file.schema_arrow
            for number, field in enumerate(schema):
                if str(field.type) in _BINARY and _is_text(file, field.name):
                    schema = schema.set(number, field.with_type(pyarrow.string()))
            return schema
    except parquet_errors():
        return None


def _is_text(file: Any, column: str) -> bool:
    """By its first few values. Any audio file has a byte 0 or 255, and text has neither."""
    for group in range(file.num_row_groups):
        with suppress(*parquet_errors()):
            for batch in file.iter_batches(8, [group], [column], use_threads=False):
                if values := b"".join(filter(None, batch.column(0).to_pylist())):
                    return 0 not in values and 255 not in values
    return False


def _audio_columns(schema: Any) -> list[str]:
    """The utterance's own first. It is embedded, or else a path."""
    embedded = [field.name for field in schema if _holds_audio(field)]
    names = embedded or [field.name for field in schema if _is_plain(field.type)]
    at = match_fields(tuple(names)).get("audio", [0] if embedded else [])
    return list(dict.fromkeys([names[first] for first in at[:1]] + embedded))


def _has_samples(schema: Any) -> bool:
    return bool(_audio_columns(schema)) and _INDEX_COLUMN not in schema.names


def _is_list(field: Any) -> bool:
    return bool(field.type.num_fields) and not _parts(field.type)


def _has_conversations(schema: Any) -> bool:
    lists = [field.name for field in schema if _is_list(field)]
    clips = content_fields(dict.fromkeys(schema.names, "")).get("audios")
    has_clip = clips not in lists and bool(_audio_columns(schema))
    return is_conversation(schema.names, lists, has_clip) and _INDEX_COLUMN not in schema.names


def kind_of(path: Path) -> Kind:
    if (schema := _schema(path)) is None:
        return "damaged"
    if _has_conversations(schema):
        return "conversations"
    return "samples" if _has_samples(schema) else "archive"


def samples(path: Path) -> Iterator[Sample]:
    if (schema := _schema(path)) is None:
        fault = lost(path, f"all of its {path.stat().st_size:,} bytes")
        yield Sample(str(path), 0, fault, {}, (path.name,))
        return
    if not (_has_samples(schema) or _has_conversations(schema)):
        raise UserError(
            f"{path}: none of the columns {schema.names[:20]} holds one clip a row, "
            f"or its file's name. Call that one of: {usual_names('audio')}. Give each clip of "
            "a list its own row. For omniio's index, name the dataset's JSON."
        )
    with open_parquet(path) as file:
        reader, first, missing = _Reader(path, file, schema), 0, 0
        for group, size in enumerate(row_group_sizes(file)):
            row, end = first, first + size
            with suppress(*parquet_errors()):
                for record in reader.records(group):
                    yield reader.sample(row, record)
                    row += 1
            first, missing = end, missing + end - row
    if missing:
        yield Sample(str(path), 0, lost(path, f"{missing} of its {first} rows"), {}, (path.name,))


def _may_have_nulls(metadata: Any, column: str) -> bool:
    """A child reads the footer's statistics, since pyarrow aborts the process on damaged ones."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    try:
        os.close(2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = (group.column(n) for group in groups for n in range(group.num_columns))
        nulls = {one.statistics.null_count for one in chunks if one.path_in_schema == column}
        os._exit(bool(nulls - {0}))
    finally:
        os._exit(1)


class _Reader:
    def __init__(self, path: Path, file: Any, schema: Any) -> None:
        self._path, self._file, self._names = path, file, schema.names
        self._audio, self._turns = _audio_columns(schema), list[str]()
        self._is_chat = _has_conversations(schema)
        if self._is_chat:
            self._audio = [name for name in self._audio if _holds_audio(schema.field(name))]
            content = content_fields(dict.fromkeys(schema.names, "")).values()
            self._turns = [name for name in content if _is_list(schema.field(name))]
        self._embedded = {
            name: schema.names.index(name)
            for name in self._audio
            if _holds_audio(schema.field(name))
        }
        others = [field for field in schema if field.name not in self._embedded]
        self._columns = [f.name for f in others if _is_plain(f.type) or f.name in self._turns]
        # A row without bytes names a file. Only then are they read, to find which rows those are.
        self._columns += [
            name if _may_have_nulls(file.metadata, f"{name}.bytes") else f"{name}.path"
            for name in self._embedded
            if "path" in _parts(schema.field(name).type)
        ]
        if self._is_chat:  # A row may also have no clip.
            self._columns += [
                n for n in self._embedded if "path" not in _parts(schema.field(n).type)
            ]
        # A second clip may be called `target`, as a transcript may.
        self._renamed = {
            n: f"{n}_audio" for n in self._embedded if match_fields((n,)).keys() - {"audio"}
        }
        self._partitions = _partitions(path)
        self._digest = digest([path.name, path.stat().st_size, self._partitions])[:8]
        self._labels = _class_labels(schema)
        dropped = [field.name for field in others if field.name not in self._columns]
        log_fates(path.name, dict.fromkeys(dropped, "not kept, as it is no text or number"))

    def records(self, group: int) -> Iterator[dict[str, Any]]:
        if not self._columns:
            yield from ({} for _ in range(self._file.metadata.row_group(group).num_rows))
            return
        size = 8 if self._turns or set(self._columns) & set(self._embedded) else _ROWS_AT_ONCE
        for batch in self._file.iter_batches(size, [group], self._columns, use_threads=False):
            yield from batch.to_pylist()

    def sample(self, row: int, record: dict[str, Any]) -> Sample:
        name = ""
        for column, number in reversed(self._embedded.items()):
            name, is_null = _name_of(record.get(column)), record.get(column, True) is None
            own = self._located(record.get(column), row, number)
            record[column] = "" if is_null and self._is_chat else own
        record |= {column: self._all_located(record[column], row, column) for column in self._turns}
        cells = json.loads(json.dumps(record, default=_as_string))
        fault = None
        for column, value in record.items():
            if isinstance(value, bytes) and cells[column].encode() != value:
                fault = UserError(f"a cell is not UTF-8 text (column {column!r}; convert it)")
        for column, labels in self._labels.items():
            if isinstance(cells.get(column), int):
                cells[column] = labels.get(cells[column], "")
        audio = str(cells.pop(self._audio[0]) or "") if self._audio else ""
        cells = self._partitions | {self._renamed.get(n, n): cell for n, cell in cells.items()}
        stem = splitext(name if self._embedded else audio)[0]
        if self._is_chat:  # Many may be about one clip, or about none.
            stem = f"row{row + 1:06}-{self._digest}"
        return Sample(
            str(self._path), row + 1, fault or audio, cells, (basename(stem),), bool(self._embedded)
        )

    def _located(self, clip: Any, row: int, column: int) -> str:
        name = _name_of(clip)
        is_outside = name and "bytes" in clip and not (clip["bytes"] or clip.get("array"))
        return name if is_outside else in_shard(self._path, row, column)

    def _all_located(self, cell: Any, row: int, column: str) -> Any:
        numbers = count(self._names.index(column), len(self._names))
        return with_clips(cell, lambda clip: self._located(clip, row, next(numbers)))


def _name_of(clip: Any) -> str:
    return _as_string(clip.get("path") or "") if isinstance(clip, dict) else ""


def _partitions(path: Path) -> dict[str, str]:
    """A partitioned set has these columns only in its folders' names, such as `lang=de`."""
    cells = {}
    for folder in takewhile(lambda one: "=" in one.name, Path(abspath(path)).parents):
        column, _, value = map(unquote, folder.name.partition("="))
        if "set" not in match_fields((column,)):  # Any folder's name gives that.
            cells[column] = "" if value == "__HIVE_DEFAULT_PARTITION__" else value
    return cells


def _as_string(value: Any) -> str:
    """Of bytes, a date or a decimal."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _class_labels(schema: Any) -> dict[str, dict[int, str]]:
    """Such a column holds numbers, and the file's metadata their names."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: dict(enumerate(feature["names"]))
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}
