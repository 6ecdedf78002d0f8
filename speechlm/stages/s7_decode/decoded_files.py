"""Stage 7's files in a decoding's folder: whether they are whole, and clearing them away."""

import itertools
import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.datadir.tables import read_table
from speechlm.stages.common.stamps import read_stamp
from speechlm.storage import damage, digest, discard, seal, write_json

logger = logging.getLogger(__name__)

Tables = dict[str, dict[str, str]]

HYPOTHESES = "text"
_AUDIO = r"(target\d+_)?wav|resynthesized(_input)?"
_TABLES = rf"(target\d+_)?(text|nbest)|({_AUDIO})\.scp|ids|listed\.tsv|likelihood|masked"


def audio_name(utterance: str) -> str:
    # An id may hold a slash, or be too long for a file name.
    is_plain = re.fullmatch(r"\w[\w.-]{0,99}", utterance, re.ASCII)
    return f"{utterance if is_plain else digest(utterance)}.wav"


def write_shard(directory: Path, path: Path, tables: Tables) -> None:
    recordings = [one for name in tables if name.endswith(".scp") for one in tables[name].values()]
    files = seal(directory, recordings)
    write_json(path, {"tables": tables, "digest": digest(tables), "files": files})


def read_shard(directory: Path, path: Path) -> Tables | None:
    """None if it, or a recording that it names, is missing or damaged."""
    shard = read_stamp(path.parent, path.name)
    is_whole = "tables" in shard and shard.get("digest") == digest(shard["tables"])
    return shard["tables"] if is_whole and not damage(directory, shard["files"]) else None


def record(directory: Path, names: list[str]) -> dict[str, Any]:
    """What a stamp must hold of the finished files."""
    found: dict[str, Any] = {"files": seal(directory, names)}
    if HYPOTHESES in names:
        found["last_line"] = (directory / HYPOTHESES).read_bytes().splitlines()[-1].decode()
    return found


def is_edited(directory: Path, stamp: dict[str, Any], ids: list[str]) -> bool:
    """Whether the hypotheses have changed, and by a user's hand: nothing of them is lacking."""
    sealed, path = stamp.get("files", {}).get(HYPOTHESES), directory / HYPOTHESES
    if not (sealed and path.is_file() and damage(directory, {HYPOTHESES: sealed})):
        return False
    ending, written = path.read_bytes().rpartition(b"\n")[2], stamp["last_line"].encode()
    if ending and ending != written and written.startswith(ending):
        return False
    try:
        table = read_table(path)
    except UserError:
        return False
    return table.keys() >= set(ids) and not any("\0" in text for text in table.values())


def clear(directory: Path, stamp: dict[str, Any], ids: list[str]) -> dict[str, str]:
    """Delete what stage 7 wrote, and rename what may be a user's. Returns old and new names."""
    sealed, backups = stamp.get("files", {}), {}
    for path in list(_in_the_way(directory, sealed, ids)):
        name = str(path.relative_to(directory))
        if name in sealed:
            is_ours = not damage(directory, {name: sealed[name]})
        else:  # An unfinished decoding, or an older release's, has no seals.
            is_ours = bool(stamp) and not sealed and name != HYPOTHESES
        if is_ours:
            path.unlink()
            continue
        free = (f"{name}.backup{number}" for number in itertools.count(1))
        backups[name] = next(one for one in free if not (directory / one).exists())
        path.rename(directory / backups[name])
    discard(directory / "shards")
    return backups


def review_backups(directory: Path, backups: dict[str, str]) -> None:
    """Drop each that the new file holds in full, and tell of the others."""
    for name, backup in backups.items():
        new, old = directory / name, directory / backup
        if old.is_file() and new.is_file() and new.read_bytes().startswith(old.read_bytes()):
            old.unlink()
        elif old.exists():
            logger.warning(f"the earlier {new} may hold your edits, and is kept as {old}")


def _in_the_way(directory: Path, sealed: Collection[str], ids: list[str]) -> Iterator[Path]:
    """Stage 7's tables, and its recordings of the ids that it had or will have."""
    listing = directory / "ids"
    earlier = listing.read_text("utf-8", "replace").split() if listing.is_file() else []
    names = {audio_name(utterance) for utterance in (*earlier, *ids)}
    names |= {Path(name).name for name in sealed}
    for path in directory.glob("*"):
        if re.fullmatch(_TABLES, path.name) or path.name in sealed:
            yield path
        elif re.fullmatch(_AUDIO, path.name):
            yield from (clip for clip in path.glob("*.wav") if clip.name in names)
