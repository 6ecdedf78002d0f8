"""The utterances that a name stands for, as an id, a clip or a speaker."""

import os
import unicodedata
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import groupby
from pathlib import Path

from speechlm.formats.audio.locations import shard_of
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import plain_label
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.listing import clip_name
from speechlm.formats.readers.entries import as_id
from speechlm.formats.spool import Row, key_of, ordered

CLIP_KINDS = "id", "path", "folder and name", "name"


class UtteranceNames:
    """Of the sets by role. A name that two files have stands for neither."""

    def __init__(self, sets: Mapping[str, Corpus]) -> None:
        self._index = cache(lambda kind: DiskTable(_index(sets, kind)))

    def find(self, name: str, kind: str, folder: Path) -> list[tuple[str, str]]:
        """Pairs of id and role. `kind` is "speaker" or in `CLIP_KINDS`; paths start in `folder`."""
        if kind == "path":
            name = os.path.abspath(os.path.join(folder, name.replace("\\", "/")))
        return self._index(kind).get(_spelt(name, kind), [])


def _spelt(name: str, kind: str) -> str:
    name = unicodedata.normalize("NFC", name)
    if kind in ("id", "speaker"):
        return as_id(name) if kind == "id" else plain_label(name)
    *folders, last = name.replace("\\", "/").split("/")
    kept = {"path": folders, "folder and name": folders[-1:], "name": []}[kind]
    return "/".join([*kept, clip_name(last)])


def _index(sets: Mapping[str, Corpus], kind: str) -> Iterator[Row]:
    def rows() -> Iterator[Row]:
        for role, corpus in sets.items():
            for key in corpus.ids():
                if kind == "speaker":
                    yield _spelt(corpus.speaker(key), kind), "", key, role
                elif kind == "id":  # Each set may count from 1.
                    yield _spelt(key, kind), role, key, role
                elif location := corpus.heard_in(key):
                    is_unnamed = kind == "name" and shard_of(location)  # Its name became its id.
                    yield _spelt(key if is_unnamed else location, kind), location, key, role

    for name, group in groupby(ordered(rows()), key_of):
        own = list(group)
        if len({owner for _, owner, _, _ in own}) == 1:
            yield name, [(key, role) for *_, key, role in own]
