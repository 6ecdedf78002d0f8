"""What a stage writes last, to say what its output was made from."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from speechlm.storage import is_read_only, locked, write_json

STAMP = "stamp.json"
# The stages, in order. Raise one's revision when a mend changes what it makes of the same inputs.
# Output of an earlier revision is then not up to date.
REVISIONS = {
    "prepare": 2,
    "validate": 2,
    "train_tokenizers": 1,
    "tokenize": 1,
    "train": 2,
    "export": 4,
    "decode": 2,
    "score": 3,
    "pack": 2,
}
# The revision of a stamp that names none, where that is not 1.
_UNNAMED = {"decode": 2, "score": 2}
_unwritten: dict[str, dict[str, Any]] = {}


def read_stamp(directory: Path, name: str = STAMP) -> dict[str, Any]:
    """Empty if the stage has not finished there, or if the stamp is damaged."""
    try:
        stamp = json.loads((directory / name).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return stamp if isinstance(stamp, dict) else {}


def remembered(folder: Path, name: str, find: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """What is slow to find is kept in a file, since each stage and each rank asks for it."""
    if found := read_stamp(folder, name) or _unwritten.get(name):
        return found
    if is_read_only(folder):
        return _unwritten.setdefault(name, find())
    with locked(folder / ".remembered.lock"):
        if not (found := read_stamp(folder, name)):
            write_json(folder / name, found := find())
    return found


def is_of_earlier_revision(stamp: dict[str, Any], stage: str) -> bool:
    return bool(stamp) and stamp.get("revision", _UNNAMED.get(stage, 1)) != REVISIONS[stage]
