"""Telling cheaply whether a data directory has changed since it was checked."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from speechlm.formats.audio.locations import files_named
from speechlm.formats.audio.resolver import Resolver
from speechlm.formats.datadir import (
    DIALOGUE_FILE,
    has_segments,
    modality_of,
    table_names,
)
from speechlm.formats.datadir.dialogues import scan_dialogues
from speechlm.formats.datadir.tables import REJECTED_FILE
from speechlm.formats.spool import ordered
from speechlm.storage import file_digest, file_status
from speechlm.text_files import read_lines


def fingerprint(directory: Path, root: Path | None = None) -> str:
    """A hash that changes with any table, or with the size or time of any audio file."""
    content = hashlib.sha256()
    resolver = Resolver.for_index(directory, root)
    if (directory / REJECTED_FILE).is_file():
        content.update(file_digest(directory / REJECTED_FILE).encode())
    for name in table_names(directory):
        for file_name in [name, "segments"] if has_segments(directory, name) else [name]:
            content.update(f"{file_name} {file_digest(directory / file_name)}\n".encode())
        locations: Iterable[str] = ()
        if name == DIALOGUE_FILE:
            rows = scan_dialogues(directory / name, root)[0].rows
            as_written = ordered((line, turns) for _, turns, line in rows)
            locations = (
                value for _, turns in as_written for _, kind, value in turns if kind == "audio"
            )
        elif modality_of(name) == "audio":
            locations = (line.split(None, 1)[-1] for _, line in read_lines(directory / name))
        for location in locations:
            for path in files_named(location):
                # The path counts too, because the cleaned table has to follow a moved corpus.
                content.update(file_status(resolver.resolve(path)))
    return content.hexdigest()[:16]
