"""Tokenizers that version 1 of the experiment format named, and hashed, without their defaults."""

from pathlib import Path
from typing import Any

from speechlm.config import to_plain
from speechlm.config.schema import changed_keys, from_plain
from speechlm.config.tokenizers import TokenizerConfig
from speechlm.stages.common.stamps import read_stamp
from speechlm.storage import digest
from speechlm.tokenizers.folder import HEADER


def old_settings(config: TokenizerConfig) -> dict[str, Any]:
    plain = to_plain(config)
    return {str(key): plain[key] for key, *_ in changed_keys(config)}


def find_old(
    tokenizers: Path, name: str, config: TokenizerConfig, tables: list[str]
) -> Path | None:
    """Only if all its settings, the defaults too, are those of `config`."""
    folder = tokenizers / f"{name}-{digest([old_settings(config), tables])}"
    stored = read_stamp(folder, HEADER).get("config")
    return folder if stored and from_plain(type(config), stored, stored=True) == config else None
