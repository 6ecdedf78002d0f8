"""Clips that are not where their manifest says, but elsewhere in the corpus's folder or in tars."""

import heapq
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import filterfalse, groupby, takewhile
from operator import eq
from os.path import basename, splitext
from pathlib import Path
from typing import NamedTuple

from speechlm.formats.audio.locations import TARS, is_absent, shard_of
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir.tables import Rejection
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.listing import AUDIO_SUFFIXES, clip_name, files_below
from speechlm.formats.readers.entries import as_id, common_folder, location_fault
from speechlm.formats.readers.names import role_of
from speechlm.formats.readers.tars import clips_in, gzipped_names
from speechlm.formats.spool import Row, Spool, key_of, ordered

logger = logging.getLogger(__name__)


class _Clip(NamedTuple):
    path: str
    """Below the corpus's folder. A tar counts as a folder."""
    location: str

    def lies_in(self, folders: list[str], root_name: list[str]) -> bool:
        """So clean/1.wav is not taken for noisy/1.wav. The corpus's own folder may be renamed."""
        own = _folders(self.path)
        return own == folders or set(own) >= {*folders, *root_name}

    def rival_of(self, gone: Path, manifest: str) -> str | None:
        """The folder that stands for `gone`'s parent, as noisy does in noisy/wavs for clean/wavs.

        One that holds the manifest is the corpus's own, under a new name.
        """
        own = _folders(self.path)
        above = own[: own.index(gone.name)] if gone.name in own else []
        is_own = manifest.split("/")[: len(above)] == above
        return above[-1] if above and not is_own and gone.parent.name not in above else None


class MovedAudio:
    """Finds the audio of sets below `top`, which it searches once at most."""

    def __init__(self, top: Path, skip: Callable[[str], bool] = lambda _: False) -> None:
        self._top, self._skip = os.path.join(os.path.abspath(top), ""), skip
        self._damaged: dict[str, str] = {}
        self.tars: set[str] = set()
        """Those in which a set has audio."""

    def find(self, corpus: Corpus, role: str | None, manifest: str = "") -> None:
        """Only if all its audio is absent, since single clips may have been deleted on purpose.

        `manifest` is the path of the set's list below `top`.
        """
        if not all(os.path.isabs(path) and is_absent(path) for path in corpus.audio_files()):
            return
        if not (paths := DiskSet.of(corpus.audio_files())):
            return
        found = DiskTable(self._matches(paths, self._loose, role, manifest))
        if 2 * _located(found) < len(paths):  # A few may have been unpacked, to listen to.
            packed = DiskTable(self._matches(paths, self._packed, role, manifest))
            found = max(found, packed, key=lambda one: (_located(one), len(one)))
            for tar, fault in self._damaged.items():
                if role is None or role_of(tar) in (role, None):
                    corpus.rejected.append(Rejection(as_id(basename(tar)), basename(tar), fault))
        if not found:
            return
        moved = DiskTable((path, new) for path, (new, _) in found.items() if new)
        faults = DiskTable((path, fault) for path, (_, fault) in found.items() if fault)
        corpus.move_audio(lambda path: moved.get(path, path), faults)
        self.tars.update(filter(None, map(shard_of, moved.values())))
        if example := next(iter(moved), None):
            logger.info(
                f"No audio is where its manifest says. {len(moved)} of {len(paths)} file(s) were "
                f"found by name, such as {example} at {moved[example]}."
            )

    def _files(self, suffixes: tuple[str, ...]) -> Iterator[str]:
        return files_below(self._top, self._skip, lambda name: name.lower().endswith(suffixes))

    def _row(self, path: str, location: str) -> Row:
        path = _tidy(path)
        return clip_name(path), _Clip(path.removeprefix(self._top), location)

    @cached_property
    def _loose(self) -> Spool:
        return ordered(self._row(path, path) for path in self._files(AUDIO_SUFFIXES))

    @cached_property
    def _packed(self) -> Spool:
        def rows() -> Iterator[Row]:
            tars = list(self._files(TARS))
            copies = set(map(str, gzipped_names(map(Path, tars))))
            for tar in filterfalse(copies.__contains__, tars):
                folder = splitext(tar)[0].removesuffix(".tar")
                clips, fault = clips_in(Path(tar))
                if fault:
                    self._damaged[tar.removeprefix(self._top)] = str(fault)
                yield from (self._row(f"{folder}/{name}", place) for name, place in clips)

        return ordered(rows())

    def _matches(
        self, paths: DiskSet, clips: Spool, role: str | None, manifest: str
    ) -> Iterator[Row]:
        """Each path that a clip fits, with that clip's location or with why it is not taken."""
        root = common_folder(map(_tidy, paths))
        # One that exists is only where bare names were expected, and says nothing of them.
        root_name = [] if os.path.isdir(root) else [Path(root).name]
        gone = None if os.path.isdir(Path(root).parent) else Path(root)
        wanted = ordered((clip_name(_tidy(path)), path) for path in paths)
        for _, group in groupby(heapq.merge(wanted, clips, key=key_of), key_of):
            items = [item for _, item in group]
            own = [item for item in items if isinstance(item, str)]
            by_folder = defaultdict(list)  # Every clip of a corpus may be called audio.wav.
            for clip in items[len(own) :]:
                for folder in {"", *_folders(clip.path)}:
                    by_folder[folder].append(clip)
            for path in own:
                tidy = _tidy(path)
                folders = _folders(tidy.removeprefix(root))
                near = min((by_folder[folder] for folder in ("", *folders)), key=len)
                if fitting := [clip for clip in near if clip.lies_in(folders, root_name)]:
                    yield path, _best(fitting, tidy.removeprefix(self._top), role, manifest, gone)


def _located(found: DiskTable) -> int:
    return sum(bool(location) for location, _ in found.values())


def _tidy(path: str) -> str:
    """The manifest may have been written on Windows."""
    return os.path.normpath(path.replace("\\", "/"))


def _folders(path: str) -> list[str]:
    return path.split("/")[:-1]


def _best(
    clips: list[_Clip], wanted: str, role: str | None, manifest: str, gone: Path | None
) -> tuple[str, str]:
    """`gone` is the folder that all paths share, if the one above it is missing too."""
    asked = _folders(wanted)

    def rank(clip: _Clip) -> tuple[bool, int, bool, bool]:
        folders = _folders(clip.path)
        unasked = role_of("/".join(folder for folder in folders if folder not in asked))
        equal = map(eq, reversed(folders), reversed(asked))
        return (
            role is None or unasked in (role, None),
            sum(takewhile(bool, equal)),
            role_of("/".join(folders)) == role,
            basename(clip.path) == basename(wanted),
        )

    best = max(ranks := list(map(rank, clips)))
    tied = [clip for clip, own in zip(clips, ranks, strict=True) if own == best][:2]
    if not best[0] or len(tied) > 1:
        cause = "several files have" if best[0] else "only another set has"
    elif gone and (rival := tied[0].rival_of(gone, manifest)):
        cause = f"only a clip in {rival!r}, not in {gone.parent.name!r}, has"
    else:
        fault = location_fault(tied[0].location)
        return "" if fault else tied[0].location, fault
    shown = ", ".join(clip.path for clip in tied)
    return "", f"the audio is not at its path, and {cause} its name ({shown}; correct the path)"
