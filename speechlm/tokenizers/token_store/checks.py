"""Telling whether a token store, or one of its shards, is still what stage 4 wrote.

One without checksums is judged by its structure. A `thorough` check reads all of that, and
writes them.
"""

from pathlib import Path

import numpy as np

from speechlm.formats.datadir.tables import REJECTED_FILE
from speechlm.tokenizers.token_store import (
    STORE_FILES,
    TokenFormat,
    TokenStore,
    UnreadableTokens,
    read_entry,
    read_index,
    shard_dir,
    shard_files,
    tokens_file,
)
from speechlm.tokenizers.token_store.checksums import matches_checksums, write_checksums


def store_problem(
    directory: Path, token_format: TokenFormat, *, thorough: bool = False
) -> str | None:
    """Why a finished store must be made again."""
    damaged = f"the header or the index in {directory} is damaged"
    try:
        store = TokenStore(directory)
    except UnreadableTokens:
        return damaged
    if _has_rejections(directory):
        return f"{directory} lacks the utterances in its {REJECTED_FILE}, which stage 2 could read"
    matches = matches_checksums(directory, update=thorough)
    if matches is False or store.token_format != token_format:
        return damaged
    # Where the header does not count them, the shards follow the order of the ids.
    count = store.header.get("shards", int(store.index["shard"][-1:].sum()) + bool(len(store.ids)))
    for shard in range(count):
        folder = shard_dir(directory, shard)
        if not is_sound_shard(folder, token_format, thorough=thorough):
            return f"{folder} is missing or damaged"
    if matches is None and thorough:
        parts = [read_index(shard_dir(directory, shard)) for shard in range(count)]
        if sum(len(ids) for ids, _ in parts) != len(store.ids):
            return damaged
        for ids, index in parts:
            rows = store.find(ids)
            if (rows < 0).any() or not np.array_equal(store.index[rows], index):
                return damaged
        write_checksums(directory, STORE_FILES)
    return None


def is_sound_shard(folder: Path, token_format: TokenFormat, *, thorough: bool) -> bool:
    if (matches := matches_checksums(folder, update=thorough)) is not None:
        return matches
    names = shard_files(folder)
    if _has_rejections(folder) or not all((folder / name).is_file() for name in names):
        return False
    try:
        _, index = read_index(folder)
        path = str(tokens_file(folder))
        for _, offset, frames in (index if thorough else index[-1:]).tolist():
            read_entry(path, offset, frames, token_format)
    except UnreadableTokens:
        return False
    if thorough:
        write_checksums(folder, names)
    return True


def _has_rejections(folder: Path) -> bool:
    """Earlier releases finished without the audio that they could not read at the time."""
    path = folder / REJECTED_FILE
    return path.is_file() and path.read_bytes().count(b"\n") > 1
