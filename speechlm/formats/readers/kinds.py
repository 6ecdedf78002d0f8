"""Telling a file's format by its content."""

import re
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.datadir import known_modality
from speechlm.formats.json_records import Record, read_records
from speechlm.formats.readers.fields import match_fields
from speechlm.formats.readers.names import format_of, stem_of
from speechlm.formats.readers.spreadsheet import find_dialect
from speechlm.text_files import read_lines

_REFUSED = {
    (b"PK\3\4", b"\xd0\xcf\x11\xe0"): "a workbook or a zip archive. Save it as CSV, or unpack it",
    (b"PAR1",): "a Parquet file. Export it as CSV or JSON lines, with paths to audio files",
    (b"RIFF", b"fLaC", b"OggS", b"ID3\3", b"ID3\4", b"NIST_1A"): "one recording. Name its folder",
    (b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed, but not with gzip. Unpack it",
}


def kind_of_file(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Save the manifest to a file.")
    try:
        with path.open("rb") as file:
            head = file.read(8)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    for magic, what in _REFUSED.items():
        if head.startswith(magic):
            raise UserError(f"{path} is {what}.")
    _, line = next(read_lines(path), (0, ""))
    if not line:
        return "empty"
    if re.match(r'\{\s*("|\'|\}|$)|\[\s*(\{|\[|\]|$)', line) or ".json" in path.name.lower():
        first = next((record for _, record in read_records(path) if record), None)
        return _kind_of_record(first) if first else "empty"
    # An index may hold commands, so a file is one only if its name says so.
    if format_of(path.name) == "scp":
        return "index" if known_modality(f"{stem_of(path.name)}.scp") else "features"
    return "spreadsheet" if find_dialect(path) else "other"


def kind_or_unreadable(path: Path) -> str:
    try:
        return kind_of_file(path)
    except UserError:
        return "unreadable"


def _kind_of_record(record: Record) -> str:
    for keys, kind in {
        ("data_entry",): "espnet",
        ("data_files", "vocabularies"): "features",
        ("example_id", "messages"): "dialogues",
        ("storage_type",): "features",
        ("sources", "sampling_rate"): "recordings",
    }.items():
        if record.keys() >= set(keys):
            return kind
    if str(record.get("type")).endswith("Cut") or "supervisions" in record:
        return "cuts"
    if "audio" in match_fields(tuple(record)):
        return "records"
    return "supervisions" if {"recording_id", "start"} <= record.keys() else "other_json"
