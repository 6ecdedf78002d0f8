"""JSON lines as NeMo and FunASR write them, and the same records in one JSON document."""

from collections.abc import Iterator
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.corpus import Corpus
from speechlm.formats.json_records import read_records
from speechlm.formats.readers.entries import Entry, corpus_of
from speechlm.formats.readers.fields import entries_of, match_fields, usual_names


def read_json_manifest(path: Path) -> Corpus:
    return corpus_of(json_entries(path), path)


def json_entries(path: Path) -> Iterator[Entry]:
    rows = (
        (position, tuple(record), list(record.values()))
        for position, record in read_records(path)
        if record
    )
    has_entries = has_audio = False
    for entry in entries_of(path, rows):
        has_entries, has_audio = True, has_audio or entry.audio is not None
        yield entry
    if has_entries and not has_audio:
        first = next(record for _, record in read_records(path) if record)
        # With only ids and text it is ESPnet's text format; anything more may be misnamed audio.
        if "audio" not in match_fields(tuple(first)) and set(first) - {"id", "text"}:
            raise UserError(
                f"{path}: none of the keys {list(first)[:20]} names the audio. "
                f"Call it one of: {usual_names('audio')}."
            )
