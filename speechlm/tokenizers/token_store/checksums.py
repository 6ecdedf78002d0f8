"""Checksums of the files in a folder, which are read again only once one has been touched.

Unlike `storage.seal`, this is for folders that are large and often copied. When they were last read
is kept as the time of the checksum file, so a copy is read once and stays the same byte for byte.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from speechlm.storage import file_digest, write_json

CHECKSUMS = "checksums.json"
QUICK_TO_READ_BYTES = 1 << 20


def _time(folder: Path, names: Iterable[str]) -> int:
    # No program can set a ctime back. The minute keeps a fresh copy from matching by chance.
    return max((folder / name).stat().st_ctime_ns for name in names) - 60 * 10**9


def _write(folder: Path, entries: dict[str, list], time: int) -> None:
    write_json(folder / CHECKSUMS, entries)
    os.utime(folder / CHECKSUMS, ns=(time, time))


def write_checksums(folder: Path, names: Iterable[str]) -> None:
    entries = {n: [(folder / n).stat().st_size, file_digest(folder / n)] for n in names}
    _write(folder, entries, _time(folder, entries))


def matches_checksums(folder: Path, *, update: bool = False) -> bool | None:
    """None if it has none. `update` spares the next call from reading what this one had to."""
    try:
        entries = json.loads((folder / CHECKSUMS).read_bytes())
        sizes = {folder / name: size for name, (size, _) in entries.items()}
    except (FileNotFoundError, ValueError, TypeError, AttributeError):
        return None
    if not all(path.is_file() and path.stat().st_size == size for path, size in sizes.items()):
        return False
    if (time := _time(folder, entries)) != (folder / CHECKSUMS).stat().st_mtime_ns:
        if any(file_digest(folder / name) != digest for name, (_, digest) in entries.items()):
            return False
        if update and sum(sizes.values()) > QUICK_TO_READ_BYTES:
            _write(folder, entries, time)
    return True
