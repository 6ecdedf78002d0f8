"""ESPnet's dialogues: one JSON object a line, with `example_id` and `messages`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio.locations import Resolver, is_command
from speechlm.formats.datadir.tables import conflict_reason, sorted_rows, unique_rows
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.json_records import Record, read_records
from speechlm.formats.spool import Row
from speechlm.storage import staged

ROLES = ("system", "user", "assistant")
MODALITIES = ("text", "audio")

Turn = tuple[str, str, str]
"""A role, a modality, and the text or the absolute path of the audio."""


def scan_dialogues(path: Path, root: Path | None = None) -> tuple[DiskTable, dict[str, str]]:
    """The sound dialogues, as rows of (id, turns, line), and why each other one is not."""
    table, conflicts = unique_rows(_parsed_rows(path, root), lambda row: f"{path}:{row[2]}")
    faults = {key: fault for key, _, _, _, fault in table.rows if fault}
    for (key, _, line, _, _), other in conflicts:
        faults[key] = conflict_reason(key, f"{path}:{line}", other[2])
    sound = DiskTable((key, turns, line) for key, _, line, turns, _ in table.rows if turns)
    return sound, faults


def _parsed_rows(path: Path, root: Path | None) -> Iterator[Row]:
    """(id, hash of the content, line, turns, fault)"""
    resolver = Resolver.for_index(path.parent, root)
    for number, record in read_records(path):
        if not isinstance(record.get("example_id"), str | int):
            raise UserError(f'{path}:{number}: a dialogue needs an "example_id" and "messages".')
        key = dialogue_id(record, number)
        turns, fault = [], ""
        try:
            turns = parse_turns(record.get("messages"), resolver)
        except UserError as error:
            fault = f"{error} [{path.name}:{number}]"
        yield key, hash(repr(record.get("messages"))), number, turns, fault


def dialogue_id(record: Record, line: int) -> str:
    words = str(record["example_id"]).replace("\0", " ").lstrip("\ufeff").split()
    return "_".join(words) or f"line{line}"


def parse_turns(messages: Any, resolver: Resolver) -> list[Turn]:
    if not isinstance(messages, list) or not messages:
        raise UserError('the dialogue has no list of "messages"')
    turns = []
    for message in messages:
        if not (
            isinstance(message, list)
            and len(message) == 3
            and all(isinstance(part, str) and "\0" not in part for part in message)
        ):
            raise UserError(f"a message is not [role, modality, content] ({str(message)[:100]})")
        role, modality = (part.strip().lower() for part in message[:2])
        content = message[2].strip()
        if role not in ROLES:
            raise UserError(f"a role is unknown ({role!r}; use {', '.join(ROLES)})")
        if modality not in MODALITIES:
            raise UserError(f"a modality is not supported ({modality!r}; use text or audio)")
        if modality == "text":
            content = " ".join(content.split())
        # Tested twice, as resolving strips quotes, which could uncover the pipe sign.
        elif is_command(content) or is_command(content := resolver.resolve(content)):
            raise UserError(f"commands are run only from wav.scp, not from JSON ({content})")
        turns.append((role, modality, content))
    return turns


def write_dialogues(path: Path, dialogues: Mapping[str, list[Turn]]) -> None:
    with staged(path) as partial, partial.open("w", encoding="utf-8") as file:
        for key, turns in sorted_rows(dialogues):
            record = {"example_id": key, "messages": turns}
            file.write(json.dumps(record, ensure_ascii=False) + "\n")
