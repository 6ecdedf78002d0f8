"""Parquet files, as Hugging Face's datasets are stored. Listing them reads none of their audio."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from posixpath import basename, splitext
from typing import Any, Literal

from speechlm.errors import UserError
from speechlm.formats.audio.locations import in_shard
from speechlm.formats.audio.shards import open_parquet, parquet_errors
from speechlm.formats.readers.columns import log_fates
from speechlm.formats.readers.embedded import Sample, lost
from speechlm.formats.readers.fields import match_fields, usual_names
from speechlm.text_files import note_input

_ROWS_AT_ONCE = 512
_BINARY = "binary", "large_binary", "binary_view"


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


def _audio_columns(schema: Any) -> list[str]:
    """The utterance's own first. It is embedded, or else a path."""
    embedded = [field.name for field in schema if _holds_audio(field)]
    names = embedded or [field.name for field in schema if _is_plain(field.type)]
    at = match_fields(tuple(names)).get("audio", [0] if embedded else [])
    return list(dict.fromkeys([names[first] for first in at[:1]] + embedded))


def kind_of(path: Path) -> Literal["samples", "archive", "damaged"]:
    note_input(path)
    try:
        with open_parquet(path) as file:
            schema = file.schema_arrow
            is_index = "start_byte_offset" in schema.names  # omniio's, which a dataset JSON names.
            return "samples" if _audio_columns(schema) and not is_index else "archive"
    except parquet_errors():
        return "damaged"


def samples(path: Path) -> Iterator[Sample]:
    if (kind := kind_of(path)) == "damaged":
        fault = lost(path, f"all of its {path.stat().st_size:,} bytes")
        yield Sample(str(path), 0, fault, {}, (path.name,))
        return
    with open_parquet(path) as file:
        if kind == "archive":
            raise UserError(
                f"{path}: none of the columns {file.schema_arrow.names[:20]} holds audio or names "
                f"its files. Call that one of: {usual_names('audio')}. For omniio's index, name "
                "the dataset's JSON."
            )
        reader, first, missing = _Reader(path, file), 0, 0
        for group in range(file.num_row_groups):
            row, end = first, first + file.metadata.row_group(group).num_rows
            with suppress(*parquet_errors()):
                for record in reader.records(group):
                    yield reader.sample(row, record)
                    row += 1
            first, missing = end, missing + end - row
    if missing:
        yield Sample(str(path), 0, lost(path, f"{missing} of its {first} rows"), {}, (path.name,))


class _Reader:
    def __init__(self, path: Path, file: Any) -> None:
        self._path, self._file, schema = path, file, file.schema_arrow
        self._audio = _audio_columns(schema)
        self._embedded = {
            name: schema.names.index(name)
            for name in self._audio
            if _holds_audio(schema.field(name))
        }
        others = [field for field in schema if field.name not in self._embedded]
        self._columns = [field.name for field in others if _is_plain(field.type)]
        self._with_paths = [n for n in self._embedded if "path" in _parts(schema.field(n).type)]
        self._labels = _class_labels(schema)
        dropped = [field.name for field in others if not _is_plain(field.type)]
        log_fates(path.name, dict.fromkeys(dropped, "not kept, as it is no text or number"))

    def records(self, group: int) -> Iterator[dict[str, Any]]:
        metadata = self._file.metadata.row_group(group)
        chunks = map(metadata.column, range(metadata.num_columns))
        nulls = {one.path_in_schema: one.statistics and one.statistics.null_count for one in chunks}
        # A row without bytes names a file. Only then are they read, to find which rows those are.
        parts = [n if nulls.get(f"{n}.bytes", 0) != 0 else f"{n}.path" for n in self._with_paths]
        if not (columns := self._columns + parts):
            yield from ({} for _ in range(metadata.num_rows))
            return
        size = 8 if set(parts) & set(self._embedded) else _ROWS_AT_ONCE
        for batch in self._file.iter_batches(size, [group], columns, use_threads=False):
            yield from batch.to_pylist()

    def sample(self, row: int, record: dict[str, Any]) -> Sample:
        name = ""
        for column, number in reversed(self._embedded.items()):
            cell = record.get(column) or {}
            name = str(cell.get("path") or "")
            is_outside = name and "bytes" in cell and not (cell["bytes"] or cell.get("array"))
            record[column] = name if is_outside else in_shard(self._path, row, number)
        # Dates and decimals become text.
        cells = json.loads(json.dumps(record, default=str))
        for column, labels in self._labels.items():
            if isinstance(cells.get(column), int):
                cells[column] = labels.get(cells[column], "")
        audio = str(cells.pop(self._audio[0]) or "")
        stem = splitext(name if self._embedded else audio)[0]
        return Sample(
            str(self._path), row + 1, audio, cells, (basename(stem),), bool(self._embedded)
        )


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
