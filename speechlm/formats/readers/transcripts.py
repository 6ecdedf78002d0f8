"""Finding each recording's transcript among the text files of a folder."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby, islice, repeat
from os.path import basename, dirname
from pathlib import Path
from typing import Any

from speechlm.formats.datadir.tables import strict_table
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.spool import Row, Spool, batched, key_of, ordered
from speechlm.text_files import MAX_LINE_CHARACTERS, read_text

_TEXT_SUFFIXES = (".normalized.txt", ".txt", ".lab", ".text")
_LISTS = (".trans.txt", "transcripts.txt", "transcriptions.txt", "transcript.txt")
_ANYWHERE = ""


class Transcripts:
    """Each clip's text, which is beside it, or in a file or list line that alone has its name.

    Texts are filed twice: by their folder and name, and by their name `_ANYWHERE`.
    """

    def __init__(self, files: Spool, clips: Spool) -> None:
        """Both hold rows of one path; `files` includes the `clips`."""
        self._clips = clips
        stems = ordered((_stem(path).casefold(),) for (path,) in clips)
        self._namesakes = DiskTable((stem, sum(1 for _ in own)) for (stem,), own in groupby(stems))
        names = Spool((path, name) for (path,) in files if (name := _clip_name(path)))
        self._texts = Spool(row for row in names if not self._is_list(row[0]))
        listed = DiskTable(
            (_key(place, key), text)
            for path in filter(self._is_list, map(key_of, names))
            for key, text in strict_table(Path(path)).items()
            for place in (dirname(path), _ANYWHERE)
        )
        self._lists = Spool(row for row in names if self._is_list(row[0]))
        self._found = Spool(self._find(_text_files(self._texts), listed))

    def _is_list(self, path: str) -> bool:
        return path.casefold().endswith(_LISTS) and _stem(path).casefold() not in self._namesakes

    def _find(self, files: DiskTable, listed: DiskTable) -> Iterator[Row]:
        """For each clip, its text files with the best first, and its line of a list."""
        namesakes = self._namesakes.get_many(_stem(path).casefold() for (path,) in self._clips)
        named, lines = self._look_up(files, str.casefold), self._look_up(listed, str)
        for (clip,), same, paths, texts in zip(self._clips, namesakes, named, lines, strict=False):
            candidates, elsewhere = (
                [path for found in pair for path in found or ()] for pair in (paths[:2], paths[2:])
            )
            if not candidates and same == 1 and len(elsewhere) == 1:
                candidates = elsewhere
            candidates.sort(key=partial(_preference, clip))
            texts = texts if same == 1 else texts[:2]
            yield clip, candidates, next((text for text in texts if text is not None), None)

    def _look_up(self, table: DiskTable, spelt: Callable[[str], str]) -> Iterator[list[Any]]:
        """For each clip, what is filed under its stem and its name: beside it, then anywhere."""
        if not table:
            return repeat([None] * 4)
        keys = (
            _key(place, spelt(name))
            for (path,) in self._clips
            for place in (dirname(path), _ANYWHERE)
            for name in (_stem(path), basename(path))
        )
        return batched(table.get_many(keys), 4)

    def __iter__(self) -> Iterator[str | None]:
        for _, paths, line in self._found:
            yield read_text(Path(paths[0]), MAX_LINE_CHARACTERS) if paths else line

    def lines_left_over(self) -> Iterator[tuple[str, Path]]:
        """The names in lists for which there is no clip, each with its list."""
        if self._lists:
            clips = DiskSet.of(
                name for (path,) in self._clips for name in (_stem(path), basename(path))
            )
            for path in map(Path, map(key_of, self._lists)):
                yield from ((key, path) for key in strict_table(path) if key not in clips)

    def left_over(self) -> Iterable[str]:
        """Unused text files that lie among used ones."""
        used = DiskSet.of(path for _, paths, _ in self._found for path in paths)
        folders = DiskSet.of(map(dirname, used))
        texts = DiskSet.of(
            path
            for path, name in self._texts
            if name not in ("readme", "license", "licence") and not name.endswith(".original")
        )
        return (path for path in texts.difference(used) if dirname(path) in folders)


def _stem(path: str) -> str:
    return os.path.splitext(basename(path))[0]


def _key(place: str, name: str) -> str:
    return f"{place}\0{name}"


def _clip_name(path: str) -> str:
    """What a text file says its clip is called, without case. Empty for any other file."""
    name = basename(path).casefold()
    return next((name.removesuffix(end) for end in _TEXT_SUFFIXES if name.endswith(end)), "")


def _text_files(texts: Spool) -> DiskTable:
    rows = ordered(
        (_key(place, name), path) for path, name in texts for place in (dirname(path), _ANYWHERE)
    )
    # Every folder may have its own "audio.txt", and two show that the name is not unique.
    return DiskTable(
        (key, [path for _, path in islice(own, 2 if key.startswith(_key(_ANYWHERE, "")) else None)])
        for key, own in groupby(rows, key_of)
    )


def _preference(clip: str, path: str) -> tuple[bool, int]:
    name = basename(path)
    kinds = [name.casefold().endswith(suffix) for suffix in _TEXT_SUFFIXES]
    return not name.startswith(_stem(clip)), kinds.index(True)
