"""What the columns of a Parquet or Arrow file hold."""

import json
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from speechlm.formats.audio.columnar import ColumnarFile, arrow_errors, open_columnar
from speechlm.formats.datadir.messages import content_columns
from speechlm.formats.readers.embedded import Kind, is_conversation
from speechlm.formats.readers.field_names import match_fields
from speechlm.text_files import note_input, parse_json

_BINARY = "binary", "large_binary", "binary_view"
_JSON = "extension<arrow.json>"


def parts(kind: Any) -> list[str]:
    return [part.name for part in kind] if str(kind).startswith("struct") else []


def holds_audio(field: Any) -> bool:
    names = set(parts(field.type))
    if "bytes" in names or str(field.type) in _BINARY:
        return not {"image", "img", "video"} & set(field.name.lower().split("_"))
    return {"array", "sampling_rate"} <= names


def is_plain(kind: Any) -> bool:
    """Not features or pictures, which would fill a table with numbers."""
    if parts(kind):
        return all(is_plain(part.type) for part in kind)
    if kind.num_fields:
        return str(kind.field(0).type) in ("string", "large_string")
    return "binary" not in str(kind)


def read_schema(path: Path) -> Any:
    """None if the file is damaged. Strings that were stored as bare bytes count as strings."""
    import pyarrow

    note_input(path)
    try:
        with closing(open_columnar(path)) as file:
            schema = file.schema
            for number, field in enumerate(schema):
                if str(field.type) in _BINARY and _is_text(file, field.name):
                    schema = schema.set(number, field.with_type(pyarrow.string()))
            return schema
    except arrow_errors():
        return None


def _is_text(file: ColumnarFile, column: str) -> bool:
    """By its first few values. Any audio file has a byte 0 or 255, and text has neither."""
    for group in range(len(file.sizes)):
        with suppress(*arrow_errors()):
            for batch in file.batches(group, [column], 8):
                if values := b"".join(filter(None, batch.column(0).to_pylist())):
                    return 0 not in values and 255 not in values
    return False


def audio_columns(schema: Any) -> list[str]:
    """The utterance's own first. It is embedded, or else a path."""
    embedded = [field.name for field in schema if holds_audio(field)]
    names = embedded or [field.name for field in schema if is_plain(field.type)]
    at = match_fields(tuple(names)).get("audio", [0] if embedded else [])
    return list(dict.fromkeys([names[first] for first in at[:1]] + embedded))


def _is_list(kind: Any) -> bool:
    return bool(kind.num_fields) and not parts(kind)


def kind_by_schema(schema: Any) -> Kind:
    if schema is None:
        return "damaged"
    if "start_byte_offset" in schema.names:  # omniio's index, which a dataset JSON names.
        return "archive"
    has_audio = bool(audio := audio_columns(schema))
    lists = [field.name for field in schema if _is_list(field.type)]
    has_clip = has_audio and content_columns(schema.names).get("audios", audio[0]) not in lists
    if is_conversation(tuple(schema.names), has_clip):
        return "conversations"
    return "samples" if has_audio else "archive"


def turn_columns(schema: Any) -> list[str]:
    """Those of a conversation that are nested, and so may hold clips at any depth."""
    fields = map(schema.field, content_columns(schema.names).values())
    return [field.name for field in fields if field.type.num_fields and not holds_audio(field)]


def holds_json(kind: Any) -> bool:
    return _JSON in str(kind)


def with_json_parsed(value: Any, kind: Any, place: str) -> Any:
    """Hugging Face stores values of mixed types as JSON, at any depth."""
    if isinstance(value, list) and _is_list(kind):
        return [with_json_parsed(one, kind.field(0).type, place) for one in value]
    if isinstance(value, dict):
        return {part.name: with_json_parsed(value[part.name], part.type, place) for part in kind}
    return parse_json(value, place) if value is not None and str(kind) == _JSON else value


def class_labels(schema: Any) -> dict[str, dict[int, str]]:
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
