"""JSON lines as NeMo and FunASR write them, and the same records in one JSON document."""

import re
from collections.abc import Iterator
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.json_records import Record, read_records
from speechlm.formats.readers.field_names import TIMES, column_of, how_to_name, match_fields
from speechlm.formats.readers.fields import Cells
from speechlm.text_files import read_lines

# Not any bracket: a spreadsheet's title may begin with one.
_JSON_START = re.compile(r"""\{\s*(["'}]|$)|\[\s*([{\[\]]|$)""")
_OF_A_CLIP = {"audio", "id", "speaker", "set", "language", "duration"}


def first_record(path: Path) -> Record | None:
    """Empty if the file is not JSON, and None if it holds nothing."""
    for _, line in read_lines(path):
        if not _JSON_START.match(line) and ".json" not in path.name.lower():
            return {}
        return next((record for _, record in read_records(path) if record), None)
    return None


def is_manifest(path: Path, record: Record) -> bool:
    return "audio" in match_fields(tuple(record))


def is_about_clip(record: Record) -> bool:
    """Whether it gives a whole file's speaker or set, and nothing that a task could write."""
    fields = match_fields(tuple(record)).keys()
    is_bare = len(fields) == len(record) and fields <= _OF_A_CLIP and not _part_of_audio(record)
    return is_bare and "audio" in fields and not fields.isdisjoint({"speaker", "set"})


def _part_of_audio(record: Record) -> Record:
    """The times and the channel in `{"audio": {"path": ..., "start_time": ...}}`."""
    name = column_of("audio", record)
    if not (name and isinstance(audio := record[name], dict) and "path" in audio):
        return {}
    return {n: v for n, v in audio.items() if match_fields((n,)).keys() & {*TIMES, "channel"}}


def json_rows(path: Path) -> Iterator[Cells]:
    has_audio, keys = False, set[str]()
    for position, record in read_records(path):
        if record:
            has_audio, keys = has_audio or is_manifest(path, record), keys or set(record)
            record = record | _part_of_audio(record)
            yield str(path), position, tuple(record), list(record.values())
    # Ids and text alone are ESPnet's text format; anything more may be misnamed audio.
    if not has_audio and keys - {"id", "text"}:
        raise UserError(
            f"{path}: none of the keys {sorted(keys)[:20]} names the audio. "
            f"Call it one of: {how_to_name('audio')}."
        )
