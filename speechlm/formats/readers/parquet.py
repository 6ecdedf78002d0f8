"""Parquet and Arrow files, in which Hugging Face stores datasets. No audio is decoded."""

import json
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import count, takewhile
from pathlib import Path
from posixpath import abspath, basename, splitext
from typing import Any
from urllib.parse import unquote

from speechlm.errors import UserError
from speechlm.formats.audio.columnar import ColumnarFile, arrow_errors, open_columnar
from speechlm.formats.audio.locations import in_shard
from speechlm.formats.audio.shards import with_clips
from speechlm.formats.datadir.choices import is_choice
from speechlm.formats.datadir.messages import content_columns
from speechlm.formats.readers.columns import log_fates
from speechlm.formats.readers.embedded import Kind, Sample, lost
from speechlm.formats.readers.field_names import how_to_name, match_fields
from speechlm.formats.readers.parquet_schema import (
    audio_columns,
    class_labels,
    holds_audio,
    holds_json,
    is_plain,
    kind_by_schema,
    parts,
    read_schema,
    turn_columns,
    with_json_parsed,
)
from speechlm.storage import digest
from speechlm.text_files import json_constant

_ROWS_AT_ONCE = 512


def kind_of(path: Path) -> Kind:
    return kind_by_schema(read_schema(path))


def samples(path: Path) -> Iterator[Sample]:
    schema = read_schema(path)
    if (kind := kind_by_schema(schema)) == "damaged":
        fault = lost(path, f"all of its {path.stat().st_size:,} bytes")
        yield Sample(str(path), 0, fault, {}, (path.name,))
        return
    if kind == "archive":
        raise UserError(
            f"{path}: none of the columns {schema.names[:20]} holds one clip a row, "
            f"or its file's name. Call that one of: {how_to_name('audio')}. Give each clip of "
            "a list its own row, and store samples in one column as `array` and `sampling_rate`. "
            "For omniio's index, name the dataset's JSON."
        )
    with closing(open_columnar(path)) as file:
        reader, first, missing = _Reader(path, file, schema, kind == "conversations"), 0, 0
        for group, size in enumerate(file.sizes):
            row, end = first, first + size
            with suppress(*arrow_errors()):
                for record in reader.records(group):
                    yield reader.sample(row, record)
                    row += 1
            first, missing = end, missing + end - row
    costs = [f"{missing} of its {first} rows"] if missing else []
    costs += [] if file.is_whole else [f"any after row {first}"]
    if costs:
        yield Sample(str(path), 0, lost(path, ", and ".join(costs)), {}, (path.name,))


class _Reader:
    def __init__(self, path: Path, file: ColumnarFile, schema: Any, is_chat: bool) -> None:
        self._path, self._file, self._names = path, file, schema.names
        self._is_chat, audio = is_chat, audio_columns(schema)
        self._embedded = {n: schema.names.index(n) for n in audio if holds_audio(schema.field(n))}
        # A conversation's paths are among its fields, as in JSON.
        self._audio = list(self._embedded) if self._is_chat else audio
        self._optional = set(self._embedded).difference(() if is_chat else audio[:1])
        """The clips that a row may lack."""
        self._turns = turn_columns(schema) if self._is_chat else []
        others = [field for field in schema if field.name not in self._embedded]
        said = {*self._turns, *filter(is_choice, content_columns(schema.names).values())}
        kept = [field for field in others if is_plain(field.type) or field.name in said]
        self._columns = [field.name for field in kept]
        self._json = {field.name: field.type for field in kept if holds_json(field.type)}
        for name in self._embedded:
            if "path" in parts(schema.field(name).type):
                # A row without bytes names a file. Only then are they read, to find those rows.
                self._columns.append(name if file.may_lack_bytes(name) else f"{name}.path")
            elif name in self._optional:
                self._columns.append(name)
        # A second clip may be called `target`, as a transcript may.
        self._renamed = {
            n: f"{n}_audio" for n in self._embedded if match_fields((n,)).keys() - {"audio"}
        }
        self._partitions = _partitions(path)
        self._digest = digest([path.name, path.stat().st_size, self._partitions])[:8]
        self._labels = class_labels(schema)
        dropped = [field.name for field in others if field.name not in self._columns]
        log_fates(path.name, dict.fromkeys(dropped, "not kept, as it is no text or number"))

    def records(self, group: int) -> Iterator[dict[str, Any]]:
        if not self._columns:
            yield from ({} for _ in range(self._file.sizes[group]))
            return
        size = 8 if self._turns or set(self._columns) & set(self._embedded) else _ROWS_AT_ONCE
        for batch in self._file.batches(group, self._columns, size):
            yield from batch.to_pylist()

    def sample(self, row: int, record: dict[str, Any]) -> Sample:
        name = ""
        for column, number in reversed(self._embedded.items()):
            name, is_null = _name_of(record.get(column)), record.get(column, True) is None
            own = self._located(record.get(column), row, number)
            record[column] = "" if is_null and column in self._optional else own
        record |= {column: self._all_located(record[column], row, column) for column in self._turns}
        cells = json.loads(json.dumps(record, default=_as_string), parse_constant=json_constant)
        fault = None
        try:
            for column, kind in self._json.items():
                place = f"{self._path.name}:{row + 1}, {column!r}"
                cells[column] = with_json_parsed(cells[column], kind, place)
        except UserError as error:
            fault = error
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
