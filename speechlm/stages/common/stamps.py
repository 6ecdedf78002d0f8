"""What a stage writes last, to say what its output was made from."""

import json
from pathlib import Path
from typing import Any

STAMP = "stamp.json"


def read_stamp(directory: Path, name: str = STAMP) -> dict[str, Any]:
    """Empty if the stage has not finished there, or if the stamp is damaged."""
    try:
        stamp = json.loads((directory / name).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return stamp if isinstance(stamp, dict) else {}
