"""The names in folders, which may hold millions of recordings."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from speechlm.formats.spool import ordered

UNREAD_SUFFIXES = ".avi", ".flv", ".mpg", ".wv", ".ape", ".shn"
"""They count as clips, so that they are listed and not passed over in silence."""
# Of copies of one clip, the earliest here is likeliest to be the best.
AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".sph", ".oga", ".aiff", ".aif", ".au"),
    *(".m4a", ".aac", ".wma", ".webm", ".mp4", ".amr", ".mka", ".mkv", ".mov"),
    *(".caf", ".w64", ".aifc", ".m4b", ".m4v", ".weba", ".wmv", ".3gp", ".3gpp"),
    *UNREAD_SUFFIXES,
)
MANIFEST_NAME = re.compile(
    r"[^.].*\.(?P<format>jsonl?|ndjson|manifest|[ctp]sv|scp|parquet|arrow|tar|tgz)"
    r"([._-]((part|shard)[._-]?)?([0-9]+(-of-[0-9]+)?|a[a-z]))?(\.(gz|bz2|xz|zst))?"
    r"|(metadata|manifest|train|valid|val|dev|test)\.txt",
    re.IGNORECASE,
)


def clip_name(path: str) -> str:
    """What a clip's file has in common with its transcript's, and with a copy in another format."""
    name = unicodedata.normalize("NFC", os.path.basename(path).casefold())
    return os.path.splitext(name)[0] if name.endswith(AUDIO_SUFFIXES) else name


def suffix_rank(clip: str) -> int:
    return AUDIO_SUFFIXES.index(os.path.splitext(clip)[1].lower())


def paths_in(folder: Path, wanted: Callable[[str], object]) -> list[Path]:
    """Those whose names are `wanted`, sorted. `Path.iterdir` would hold all the others too."""
    with os.scandir(folder) as entries:
        return sorted(folder / entry.name for entry in entries if wanted(entry.name))


def folders_in(folder: Path) -> list[Path]:
    """Those that are not hidden, sorted."""
    with os.scandir(folder) as entries:
        return sorted(folder / e.name for e in entries if e.name[0] != "." and _is_folder(e))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # `is_dir` raises on a link that loops, where `isdir` says no.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def files_below(
    top: str,
    skip: Callable[[str], bool],
    wanted: Callable[[str], object] = bool,
    denied: Callable[[str], object] = bool,
) -> Iterator[str]:
    """Every file, in a fixed order and through links. Nothing hidden, and no folder to `skip`.

    `wanted` chooses files by name, and `denied` is told of each folder that may not be read.
    """
    seen, pending = set(), [top]
    while pending:
        folder = pending.pop()
        if (real := os.path.realpath(folder)) in seen or not os.path.isdir(folder):
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as entries:
                own = (e for e in entries if e.name[0] != "." and (wanted(e.name) or _is_folder(e)))
                found = ordered((entry.path, _is_folder(entry)) for entry in own)
        except PermissionError:
            if os.path.basename(folder) != "lost+found":
                denied(folder)
            continue
        yield from (path for path, is_folder in found if not is_folder)
        pending += reversed([path for path, is_folder in found if is_folder and not skip(path)])
