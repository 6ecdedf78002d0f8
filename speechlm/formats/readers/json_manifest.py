"""JSON lines as NeMo and FunASR write them, and the same records in one JSON document."""

import re
from collections.abc import Iterator
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.json_records import Record, read_records
from speechlm.formats.readers.entries import Entry
from speechlm.formats.readers.fields import entries_of, match_fields, usual_names
from speechlm.formats.spool import Spool
from speechlm.text_files import read_lines

# Not any bracket: a spreadsheet's title may begin with one.
_JSON_START = re.compile(r"""\{\s*(["'}]|$)|\[\s*([{\[\]]|$)""")


def first_record(path: Path) -> Record | None:
    """Empty if the file is not JSON, and None if it holds nothing."""
    for _, line in read_lines(path):
        if not _JSON_START.match(line) and ".json" not in path.name.lower():
            return {}
        return next((record for _, record in read_records(path) if record), None)
    return None


def is_manifest(path: Path, record: Record) -> bool:
    return "audio" in match_fields(tuple(record))


def read_json(paths: list[Path]) -> Iterator[Entry]:
    for path in paths:
        rows = Spool(
            (position, tuple(record), list(record.values()))
            for position, record in read_records(path)
            if record
        )
        if rows and not any("audio" in match_fields(keys) for _, keys, _ in rows):
            _, keys, _ = next(iter(rows))
            # Ids and text alone are ESPnet's text format; anything more may be misnamed audio.
            if set(keys) - {"id", "text"}:
                raise UserError(
                    f"{path}: none of the keys {list(keys)[:20]} names the audio. "
                    f"Call it one of: {usual_names('audio')}."
                )
        yield from entries_of(path, rows)
