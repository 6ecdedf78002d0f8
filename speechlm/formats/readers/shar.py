"""Lhotse Shar: beside `cuts.N.jsonl.gz`, a field of its cuts has `FIELD.N.tar` or `.jsonl.gz`."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from speechlm.formats.audio import AudioError
from speechlm.formats.disk_table import DiskTable, grouped
from speechlm.formats.json_records import Record, read_records
from speechlm.formats.listing import paths_in
from speechlm.formats.readers.json_manifest import first_record
from speechlm.formats.readers.tars import audio_by_name
from speechlm.text_files import note_input

_CUTS = re.compile(r"cuts(.*)\.jsonl(\.gz)?")
_FIELD = re.compile(r"(?!cuts\.)([^.]+)((\.[0-9]+)?\.jsonl(\.gz)?)")


def is_field(path: Path, record: Record) -> bool:
    """Such a file may have been added later, so the cuts need not have its values."""
    return record.keys() - {path.name.partition(".")[0]} == {"cut_id"} and bool(_cuts_of(path))


def _cuts_of(path: Path) -> Path | None:
    cuts = path.with_name(f"cuts{match[2]}") if (match := _FIELD.fullmatch(path.name)) else None
    return cuts if cuts and cuts.is_file() else None


def cuts_with_fields(paths: list[Path]) -> Iterator[tuple[Path, Iterator[tuple[int, Record]]]]:
    """Each file's cuts with their lines, and with what the other files of a shard hold."""
    fields_in = lru_cache(1)(_fields_by_cuts)
    for path in paths:
        match = _CUTS.fullmatch(path.name)
        fields = fields_in(path.parent)[path] if match else []
        yield path, _filled(path, match[1], fields) if match else read_records(path)


def _fields_by_cuts(folder: Path) -> dict[Path, list[Path]]:
    note_input(folder)
    fields = defaultdict(list)
    for path in filter(Path.is_file, paths_in(folder, _FIELD.fullmatch)):
        if (cuts := _cuts_of(path)) and is_field(path, first_record(path) or {}):
            fields[cuts].append(path)
    return fields


def _filled(path: Path, number: str, fields: list[Path]) -> Iterator[tuple[int, Record]]:
    @cache
    def clips(name: str) -> tuple[DiskTable, AudioError]:
        note_input(tar := path.parent / f"{name}{number}.tar")
        found, fault = audio_by_name(tar) if os.path.isfile(tar) else (DiskTable(), None)
        return found, fault or AudioError(f"its shard does not hold it ({tar})")

    repeats: Counter[tuple[str, str]] = Counter()

    def take(name: str, table: DiskTable, key: str) -> Any:
        """Cuts that share an id get its values in turn, as Lhotse matches them by position."""
        if len(own := table.get(key, [None])) == 1:
            return own[0]
        repeats[name, key] += 1
        return next(iter(own[repeats[name, key] - 1 :]), None)

    values = dict(map(_values, fields))
    for line, cut in read_records(path):
        key, custom = str(cut.get("id")), cut.get("custom") or {}
        if isinstance(custom, dict):  # Or else it is reported as malformed.
            added = {name: take(name, own, key) for name, own in values.items()}
            cut["custom"] = custom | {name: one for name, one in added.items() if one is not None}
            for name, recording in (custom | {"recording": cut.get("recording")}).items():
                if name.isidentifier() and (source := _placeholder(recording)):
                    found, absent = clips(name)
                    _, location = take(f"{name}.tar", found, key) or (None, absent)
                    source |= {"type": "file", "source": location}
                    cut["start"] = 0
        yield line, cut


def _values(path: Path) -> tuple[str, DiskTable]:
    name = path.name.partition(".")[0]
    return name, grouped((str(row.get("cut_id")), row.get(name)) for _, row in read_records(path))


def _placeholder(recording: Any) -> Record | None:
    with suppress(KeyError, TypeError, ValueError):
        (source,) = recording["sources"]
        if source["type"] == "shar":
            return source
    return None
