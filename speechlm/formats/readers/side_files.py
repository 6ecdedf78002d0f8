"""Files beside a corpus that say more of its utterances, such as speakers.csv and test.txt."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, filterfalse
from pathlib import Path
from typing import NamedTuple

from speechlm.errors import UserError
from speechlm.formats.datadir import known_modality
from speechlm.formats.json_records import read_records
from speechlm.formats.listing import clip_name, folders_in, paths_in
from speechlm.formats.readers.fields import Cells, fields_and_columns
from speechlm.formats.readers.json_manifest import first_record
from speechlm.formats.readers.kaldi import is_kaldi_dir
from speechlm.formats.readers.names import ROLES, is_mark, role_of
from speechlm.formats.readers.sources import Source
from speechlm.formats.readers.spreadsheet import keyed_rows
from speechlm.formats.spool import Spool
from speechlm.text_files import read_lines

logger = logging.getLogger(__name__)

_OF_A_SET = re.compile(
    f"({'|'.join(word.pattern for word in ROLES.values())})"
    r"([._-](list|set|split|ids?|files?|utts?|speakers?|spks?|labels?))*"
    r"\.((?P<plain>txt|lst|list)|[ct]sv|jsonl?)",
    re.IGNORECASE,
)
_FOLDERS = "", "split", "splits", "lists", "meta", "metadata"
_WORD = re.compile(r"[\w -]{1,20}")
_TABLE_FORMATS = "labels", "other text", "other JSON"


class SideTable(NamedTuple):
    path: Path
    rows: Spool
    """Rows of (line, cells by field, the other cells by name)."""
    fields: Collection[str]
    role: str | None = None
    """The set that the file is named for."""
    is_list: bool = False
    """With no header to say so, its lines may be names or any other text."""


def side_tables_in(tops: list[Path], others: list[Source], with_lists: bool) -> Iterator[SideTable]:
    """Of `others`, which are no manifests, and of the files that are not named like one."""
    own = (top / name for top in tops for name in _FOLDERS)
    of_sets = (folder for top in tops for folder in folders_in(top) if role_of(folder.name))
    folders = dict.fromkeys(f for f in chain(own, of_sets) if f.is_dir() and os.access(f, os.R_OK))
    formats = {one.path: one.format for one in others if one.path.parent in folders}
    tables = {path: _table(path, name) for path, name in formats.items() if name in _TABLE_FORMATS}
    for folder in filterfalse(is_kaldi_dir, folders):
        for path in filter(Path.is_file, paths_in(folder, _kaldi_column)):
            tables[path] = _collected(path, _kaldi_rows(path))
    for folder in folders if with_lists else ():
        for path in paths_in(folder, _OF_A_SET.fullmatch):
            if not tables.get(path) and (path in formats or _is_plain_list(path)):
                tables[path] = _list(path)
    return filter(None, tables.values())


def _is_plain_list(path: Path) -> bool:
    return bool((match := _OF_A_SET.fullmatch(path.name)) and match["plain"])


def _role(path: Path) -> str | None:
    return role_of(path.name) if _OF_A_SET.fullmatch(path.name) else None


def _collected(path: Path, cells: Iterable[Cells]) -> SideTable | None:
    rows = Spool((row[1], *fields_and_columns(row)) for row in cells)
    fields = {field for _, own, _ in rows for field in own}
    return SideTable(path, rows, fields, _role(path)) if rows else None


def _table(path: Path, format: str) -> SideTable | None:
    cells = _json_rows(path) if first_record(path) else keyed_rows(path)
    if (first := next(cells, None)) is None:
        return None
    fields, columns = fields_and_columns(first)
    is_keyed = not fields.keys().isdisjoint({"audio", "id"})
    if not (is_keyed or "speaker" in fields) or fields.keys() >= {"audio", "start"}:
        return None  # Times would make its rows parts of clips, as a diarizer's are.
    words = (word for word in chain(*columns.items()) if _WORD.fullmatch(word))
    has_marks = "set" in fields or _role(path) or any(map(is_mark, words))
    # An `id` alone may count anything, and Common Voice's clip_durations.tsv adds nothing.
    if has_marks or (is_keyed and "speaker" in fields) or (format == "labels" and columns):
        return _collected(path, chain([first], cells))
    return None


def _json_rows(path: Path) -> Iterator[Cells]:
    for position, record in read_records(path):
        sets = {key: own for key, own in record.items() if is_mark(key) and isinstance(own, list)}
        for mark, names in sets.items():  # {"train": ["a", "b"], "test": ["c"]}
            own = (name for name in names if isinstance(name, str | int))
            yield from ((str(path), position, ("id", "split"), (name, mark)) for name in own)
        if not sets:
            yield str(path), position, tuple(record), list(record.values())


def _kaldi_column(name: str) -> str | None:
    name = name.removesuffix(".txt")
    if name == "spk2utt":
        return "spk"
    is_labels = known_modality(name) == "label" and "." not in name
    return name.removeprefix("utt2") if is_labels else None


def _kaldi_rows(path: Path) -> Iterator[Cells]:
    names = "id", str(_kaldi_column(path.name))
    for number, line in read_lines(path):
        first, *rest = line.split()
        is_inverse = path.name.startswith("spk2")
        pairs = [(key, first) for key in rest] if is_inverse else [(first, " ".join(rest))]
        yield from ((str(path), number, names, pair) for pair in pairs)


def _list(path: Path) -> SideTable | None:
    """None if it is the transcript of a test.wav."""
    if paths_in(path.parent, lambda name: clip_name(name) == path.stem.casefold() != name):
        return None
    try:
        rows = Spool((number, {"id": line}, {}) for number, line in read_lines(path))
    except UserError as error:
        logger.warning(f"If it names the clips of a set, they are not held out: {error}")
        return None
    return SideTable(path, rows, ["id"], _role(path), is_list=True)
