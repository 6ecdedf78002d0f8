"""A file of conversations, one JSON object each. dialogue.jsonl is such a file."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio.locations import EMBEDDED, is_command, with_parts
from speechlm.formats.audio.resolver import Resolver, first_rows
from speechlm.formats.datadir.messages import Turn, parse_row
from speechlm.formats.datadir.tables import conflicts_in, sorted_rows, unique_rows
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.json_records import Record, records_by_line
from speechlm.formats.spool import Row
from speechlm.storage import digest, staged

ID_FIELDS = "example_id", "id"

Identified = Iterable[tuple[int, str, Record]]
"""Each conversation with its line and its id."""


def scan_dialogues(
    path: Path, root: Path | None = None, records: Identified | None = None
) -> tuple[DiskTable, dict[str, str]]:
    """The sound dialogues, as rows of (id, turns, line), and why each other one is not."""
    rows = _parsed_rows(path, root, identified_records(path) if records is None else records)
    table, conflicts = unique_rows(rows, lambda row: f"{path}:{row[2]}")
    faults = {key: fault for key, _, _, _, fault in table.rows if fault}
    faults |= conflicts_in(path, conflicts)
    sound = DiskTable((key, turns, line) for key, _, line, turns, _ in table.rows if turns)
    return sound, faults


def _parsed_rows(path: Path, root: Path | None, records: Identified) -> Iterator[Row]:
    """(id, hash of the content, line, turns, fault)"""
    first, records = first_rows(records)
    resolver = Resolver.for_index(path.parent, root, clips_in((r for *_, r in first), parse_row))
    for line, key, record in records:
        turns, fault = [], ""
        try:
            turns = located(parse_row(record), resolver)
        except UserError as error:
            fault = f"{error} [{path.name}:{line}]"
        yield key, hash(repr(turns or record)), line, turns, fault


def identified_records(path: Path) -> Identified:
    """An id that is made up differs from those of other files."""
    for number, (line, record) in enumerate(records_by_line(path), 1):
        yield line, own_id(record, line) or f"row{number:06}-{digest(record)[:8]}", record


def own_id(record: Record, line: int) -> str | None:
    given = (record[name] for name in ID_FIELDS if isinstance(record.get(name), str | int))
    if (name := next(given, None)) is None:
        return None
    return "_".join(str(name).replace("\0", " ").lstrip("\ufeff").split()) or f"line{line}"


def clips_in(rows: Iterable[Any], parse: Callable[[Any], list[Turn]]) -> Iterator[str]:
    """As they are written, in the rows that are well formed."""
    for row in rows:
        with suppress(UserError):
            turns = parse(row)
            yield from (c for _, kind, c in turns if kind == "audio" and isinstance(c, str))


def located(turns: list[Turn], resolver: Resolver) -> list[Turn]:
    """With each clip as an absolute path, or in base64."""
    return [
        (role, modality, _location(content, resolver) if modality == "audio" else content)
        for role, modality, content in turns
    ]


def _location(clip: Any, resolver: Resolver) -> str:
    if isinstance(clip, bytes):
        return EMBEDDED + base64.b64encode(clip).decode()
    if not isinstance(clip, str) or "\0" in clip:
        raise UserError(f"a clip is not named by its path ({clip!r:.100})")
    # Tested twice, as resolving strips quotes, which could uncover the pipe sign.
    if is_command(clip) or is_command(clip := with_parts(clip.strip(), resolver.resolve)):
        raise UserError(f"commands are run only from wav.scp, not from JSON ({clip})")
    return clip


def is_written(turns: list[Turn]) -> bool:
    return all(modality == "text" for _, modality, _ in turns)


def empty_turn(turns: list[Turn]) -> int | None:
    """The number of the first blank text that is no system's, and stands beside no clip."""
    for number, (role, _, content) in enumerate(turns):
        beside = [turn[:2] for turn in turns[max(0, number - 1) : number + 2]]
        is_space = content and (role, "audio") in beside
        if not (content.strip() or is_space or role == "system"):
            return number
    return None


def write_dialogues(path: Path, dialogues: Mapping[str, list[Turn]]) -> None:
    with staged(path) as partial, partial.open("w", encoding="utf-8") as file:
        for key, turns in sorted_rows(dialogues):
            record = {"example_id": key, "messages": list(map(_message, turns))}
            file.write(json.dumps(record, ensure_ascii=False) + "\n")


def _message(turn: Turn) -> Any:
    """As ESPnet writes it, unless that would be read without its line breaks and spaces."""
    role, modality, content = turn
    if modality == "audio" or content == " ".join(content.split()):
        return turn
    return {"role": role, "content": [{"type": "text", "text": content}]}
