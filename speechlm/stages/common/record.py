"""experiment.json: what an experiment began with, and whether it has finished."""

from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from speechlm.config import Config, read_stored_config
from speechlm.errors import UserError
from speechlm.storage import file_digest, read_versioned

FORMAT_VERSION = 2
RECORD = "experiment.json"
CONFIG = "config.yaml"


class Begun(NamedTuple):
    """An experiment that has a checkpoint. It goes on with all of this."""

    config: Config
    data: dict[str, str]
    """By "set/table", the hash of each table that it trains or validates on."""
    tokenizers: dict[str, str]
    models: dict[str, str]
    """The hash of each local model, by the setting that names it, and of each plug-in's code."""
    left_out: dict[str, list[str]]
    """By "task/set", the ids that equal a validation or test item."""
    revisions: dict[str, int]


def read_record(experiment: Path) -> dict[str, Any]:
    """The fields of `Begun` but the config; and once training has finished, `best_steps`."""
    path = experiment / RECORD
    return read_versioned(path, FORMAT_VERSION) if path.is_file() else {}


def has_begun(experiment: Path) -> bool:
    return any(experiment.glob("checkpoints/step_*")) or "best_steps" in read_record(experiment)


def read_begun(experiment: Path) -> Begun | None:
    if not (has_begun(experiment) and (record := read_record(experiment))):
        return None
    if not ((path := experiment / CONFIG).is_file() and path.stat().st_size):
        raise UserError(f"{path} is missing or empty. Restore it, or use another --tag.")
    return Begun(
        _stored_config(path, file_digest(path)),
        record["data"],
        record["tokenizers"],
        *(record.get(key, {}) for key in ("models", "left_out", "revisions")),  # From version 2.
    )


def begun_config(experiment: Path) -> Config | None:
    begun = read_begun(experiment)
    return begun.config if begun else None


@lru_cache(1)
def _stored_config(path: Path, _content: str) -> Config:
    return read_stored_config(path)
