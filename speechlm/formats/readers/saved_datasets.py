"""The folders in which Hugging Face's `datasets` saves or caches a dataset, as Arrow files."""

import logging
import re
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio.locations import ARROW
from speechlm.text_files import parse_json, read_text

logger = logging.getLogger(__name__)

# A user's manifest may have such a name too, but not the key.
_KEYS = {
    "state.json": "_data_files",
    "dataset_dict.json": "splits",
    "dataset_info.json": "features",
}
_CACHED = re.compile(r"cache-\w+\.arrow")
"""`map`, `filter` and `shuffle` leave their results beside the data."""
_SAVED = re.compile(r"data-[0-9]+-of-[0-9]+\.arrow")


def without_leftovers(folder: Path, paths: list[Path]) -> list[Path]:
    """The files of a folder, but for the library's own and the shards of an earlier save."""
    own = {path.name: value for path in paths if (value := _metadata(path)) is not None}
    paths = [path for path in paths if not (path.name in own or _CACHED.fullmatch(path.name))]
    shards, state = {path.name for path in paths if path.suffix == ARROW}, folder / "state.json"
    try:
        current = {one["filename"] for one in own[state.name]}
    except (KeyError, TypeError):
        if any(map(_SAVED.fullmatch, shards)):
            logger.warning(
                f"{folder} has no state.json that lists its shards. `save_to_disk` writes that "
                "last, so rows are missing if it was interrupted."
            )
        return paths
    if missing := current - shards:
        logger.warning(f"{state} lists {min(missing)}, which is not there. Fetch it again.")
    if earlier := shards - current:
        logger.info(f"Not read, as {state} lists others: {len(earlier)} such as {min(earlier)}")
    return [path for path in paths if path.name not in earlier]


def is_saved_dataset(folder: Path) -> bool:
    return any(_metadata(folder / name) is not None for name in _KEYS if (folder / name).is_file())


def _metadata(path: Path) -> Any:
    """None if the library has not written the file."""
    if path.name not in _KEYS:
        return None
    try:
        return parse_json(read_text(path), str(path))[_KEYS[path.name]]
    except (UserError, KeyError, TypeError):
        return None
