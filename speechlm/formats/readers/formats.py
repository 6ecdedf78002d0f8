"""The formats of manifests. A new one is a file beside this one, and a line in `FORMATS`."""

from collections.abc import Callable, Iterable
from itertools import chain, islice
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from speechlm.errors import UserError
from speechlm.formats.audio.locations import COLUMNAR, is_shard
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir.messages import content_columns, content_fields
from speechlm.formats.json_records import Record, read_records
from speechlm.formats.readers import (
    conversations,
    espnet,
    json_manifest,
    kaldi,
    lhotse,
    parquet,
    shar,
    spreadsheet,
    tars,
)
from speechlm.formats.readers.embedded import rows_of
from speechlm.formats.readers.entries import Entry
from speechlm.formats.readers.field_names import column_of, match_fields
from speechlm.formats.readers.fields import Cells, entries_of
from speechlm.formats.readers.names import suffix_of
from speechlm.formats.readers.nemo_tars import in_tars
from speechlm.formats.readers.speechbrain import in_seconds

_ROWS_TO_TELL_BY = 100


class Format(NamedTuple):
    recognises: Callable[[Path, Record], object]
    """Gets the file and its first JSON object, which is empty if the file is not JSON."""
    rank: int | None
    """A manifest is usually made from those of a higher rank beside it, and replaces them.
    A file without a rank is no manifest, and is read only if it is named."""
    entries: Callable[[list[Path]], Iterable[Entry]] | None = None
    """Reads the rows of a manifest's shards."""
    corpus: Callable[[Path], Corpus] | None = None
    """Instead of `entries`, for a format that consists of tables by id already."""
    is_last_resort: bool = False
    """It has no transcripts and no rank, and is a manifest only if nothing else is."""


def _has_conversations(path: Path, record: Record) -> bool:
    """Questions about one clip each, or about none, are the rows of an ordinary manifest."""
    if record.keys() >= {"example_id", "messages"}:
        return True
    if match_fields(tuple(record)).keys() >= {"audio", "text"}:  # A transcribed clip, with notes.
        return False
    if not content_fields(record) and ("audios" in record or "messages" in content_columns(record)):
        # This row may be the faulty one.
        return any(content_fields(row) for _, row in islice(read_records(path), _ROWS_TO_TELL_BY))
    if "question" not in content_fields(record):
        return bool(content_fields(record))
    has_audio = False
    for _, row in read_records(path):
        fields = content_fields(row)
        clips = row.get(fields.get("audios", column_of("audio", row) or ""))
        if "messages" in fields or "history" in fields or isinstance(clips, list):
            return True
        has_audio = has_audio or json_manifest.is_manifest(path, row)
    return not has_audio


def _is_features(path: Path, record: Record) -> bool:
    if record:
        return lhotse.is_features(record) or record.keys() >= {"data_files", "vocabularies"}
    return suffix_of(path.name) == "scp"


def _has_rows(path: Path, record: Record) -> bool:
    return json_manifest.is_manifest(path, record) or bool(content_fields(record))


def _is_spreadsheet(path: Path, record: Record) -> bool:
    return not record and spreadsheet.find_header(path) is not None


def _has_labels_alone(path: Path, record: Record) -> bool:
    if not record:
        return spreadsheet.header_of_labels(path) is not None
    if not json_manifest.is_about_clip(record):  # Most files need not be parsed again.
        return False
    rows = (row for _, row in islice(read_records(path), _ROWS_TO_TELL_BY) if row)
    return all(map(json_manifest.is_about_clip, rows))


def _refuse_features(path: Path) -> Corpus:
    raise UserError(f"{path} lists features or tokens, not audio. Name the data behind them.")


def _refuse_field(path: Path) -> Corpus:
    raise UserError(f"{path} is one field of a Lhotse Shar. Name its folder.")


def _read_rows(paths: list[Path]) -> Iterable[Entry]:
    """Shards may be of both kinds."""

    def rows(path: Path) -> Iterable[Cells]:
        format_of(path)  # It says what is wrong with a file that is unreadable.
        if not (record := json_manifest.first_record(path)):
            return spreadsheet.spreadsheet_rows(path)
        found = json_manifest.json_rows(path)
        return in_tars(path, found) if "shard_id" in record else found

    return entries_of(in_seconds(chain.from_iterable(map(rows, paths))))


def _shard_reader(path: Path) -> ModuleType:
    return parquet if path.name.lower().endswith(COLUMNAR) else tars


def _read_shards(paths: list[Path]) -> Iterable[Entry]:
    return entries_of(rows_of(one for path in paths for one in _shard_reader(path).samples(path)))


def _read_conversations(path: Path) -> Corpus:
    return conversations.read_samples(path, _shard_reader(path).samples(path))


def _never(*_: object) -> bool:
    return False


# A file has the first format that recognises it.
FORMATS = {
    "kaldi": Format(lambda path, _: path.is_dir(), 0, corpus=kaldi.read_kaldi_dir),
    "espnet": Format(lambda _, record: "data_entry" in record, 0, corpus=espnet.read_dataset_json),
    "dialogues": Format(_has_conversations, 1, corpus=conversations.read_dialogues),
    "index": Format(kaldi.is_index, 4, corpus=kaldi.read_kaldi_index),
    "features": Format(_is_features, None, corpus=_refuse_features),
    "recordings": Format(lhotse.is_recordings, 3, lhotse.read_recordings),
    "Shar field": Format(shar.is_field, None, corpus=_refuse_field),
    "cuts": Format(lhotse.is_cuts, 1, lhotse.read_cuts),
    "spreadsheet": Format(_is_spreadsheet, 1, _read_rows),
    "labels": Format(_has_labels_alone, None, _read_rows, is_last_resort=True),
    "json": Format(_has_rows, 1, _read_rows),
    "supervisions": Format(lhotse.is_supervisions, 2, lhotse.read_supervisions),
    "other JSON": Format(lambda _, record: bool(record), None, _read_rows),
    "other text": Format(lambda *_: True, None, _read_rows),
    "unreadable": Format(_never, None, _read_rows),
    # What `kind_of` says of a shard.
    "samples": Format(_never, 5, _read_shards),
    "conversations": Format(_never, 5, corpus=_read_conversations),
    "audio": Format(_never, None, _read_shards, is_last_resort=True),
    "damaged": Format(_never, None, _read_shards, is_last_resort=True),
    "archive": Format(_never, None, _read_shards),
}
_REFUSED = {
    (b"PK\3\4", b"\xd0\xcf\x11\xe0"): "a workbook or a zip archive. Save it as CSV, or unpack it",
    (b"PAR1",): "a Parquet file. End its name with .parquet",
    (b"\xff\xff\xff\xff", b"ARROW1"): "an Arrow file. End its name with .arrow",
    (b"RIFF", b"fLaC", b"OggS", b"ID3\3", b"ID3\4", b"NIST_1A"): "one recording. Name its folder",
    (b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed, but not with gzip. Unpack it",
}


def format_of(path: Path) -> str | None:
    """A key of `FORMATS`, by the content of the file; or None if it is empty."""
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Save the manifest to a file.")
    try:
        with path.open("rb") as file:
            head = file.read(262)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    if is_shard(path.name):
        return _shard_reader(path).kind_of(path)
    for magic, what in _REFUSED.items():
        if head.startswith(magic):
            raise UserError(f"{path} is {what}.")
    if head[257:] == b"ustar":
        raise UserError(f"{path} is a tar archive. End its name with .tar.")
    record = json_manifest.first_record(path)
    if record is None:
        return None
    return next(name for name, format in FORMATS.items() if format.recognises(path, record))
