"""Files beside a corpus that say more of its utterances, such as speakers.csv and test.txt."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import NamedTuple

from speechlm.errors import UserError
from speechlm.formats.datadir import known_modality
from speechlm.formats.datadir.tables import numbered_rows
from speechlm.formats.json_records import read_records
from speechlm.formats.listing import clip_name, folders_in, paths_in
from speechlm.formats.readers.field_names import match_fields
from speechlm.formats.readers.fields import Cells, fields_and_columns
from speechlm.formats.readers.json_manifest import first_record
from speechlm.formats.readers.kaldi import is_kaldi_dir, require_speakers_alone, speaker_rows
from speechlm.formats.readers.names import SET_LIST_NAME, is_mark, is_plain_role, role_of
from speechlm.formats.readers.sources import Source, find_sources
from speechlm.formats.readers.spreadsheet import keyed_table
from speechlm.formats.spool import Spool
from speechlm.text_files import note_input, parse_json, read_lines, read_text

logger = logging.getLogger(__name__)

_FOLDERS = "", "split", "splits", "lists", "meta", "metadata"
_WORD = re.compile(r"[\w -]{1,20}")
_TABLE_FORMATS = "labels", "other text", "other JSON", "unreadable"


class SideTable(NamedTuple):
    path: Path
    rows: Spool
    """Rows of (line, cells by field, the other cells by name)."""
    fields: Collection[str]
    is_list: bool = False
    """With no header to say so, its lines may be names or any other text."""

    @property
    def role(self) -> str | None:
        """The set that the file is named for. Of `holdout`, which leaves that open, this mark."""
        return _role(self.path)


def tables_beside(top: Path, named: Collection[Path]) -> tuple[list[Source], list[Source]]:
    """As `find_sources`, where the side tables of the manifests `named` in `top` may lie."""
    searched = [top / name for name in _FOLDERS]
    for folder in searched:
        note_input(folder)
    found = find_sources(top, lambda folder: Path(folder) not in searched, with_shards=False)
    formats = "json", "spreadsheet", *_TABLE_FORMATS
    manifests, others = (
        [one for one in own if one.format in formats and one.path not in named] for own in found
    )
    return manifests, others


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
        for path in paths_in(folder, SET_LIST_NAME.fullmatch):
            if not tables.get(path) and (path in formats or _is_plain_list(path)):
                tables[path] = _list(path)
    return filter(None, tables.values())


def _is_plain_list(path: Path) -> bool:
    return bool((match := SET_LIST_NAME.fullmatch(path.name)) and match["plain"])


def _role(path: Path) -> str | None:
    return (role_of(path.name) or path.stem) if SET_LIST_NAME.fullmatch(path.name) else None


def _collected(path: Path, cells: Iterable[Cells]) -> SideTable | None:
    rows = Spool((row[1], *fields_and_columns(row)) for row in cells)
    fields = {field for _, own, _ in rows for field in own}
    return SideTable(path, rows, fields) if rows else None


def _table(path: Path, format: str) -> SideTable | None:
    try:
        is_json = format == "other JSON" or first_record(path)
        names, cells = _json_table(path) if is_json else keyed_table(path)
    except UserError:
        return None  # Such as a workbook. The log names it as not read.
    fields = match_fields(names).keys()
    is_keyed = not fields.isdisjoint({"audio", "id"})
    if not (is_keyed or "speaker" in fields) or fields >= {"audio", "start"}:
        return None  # Times would make its rows parts of clips, as a diarizer's are.
    if "set" in fields or _role(path) or (is_keyed and "speaker" in fields):
        return _collected(path, cells)
    try:
        head = list(islice(cells, 1))
        columns = fields_and_columns(head[0])[1] if head else {}
        has_marks = any(map(is_mark, filter(_WORD.fullmatch, chain(*columns.items()))))
        # An `id` alone may count anything, and Common Voice's clip_durations.tsv adds nothing.
        is_wanted = has_marks or (format == "labels" and (columns or "language" in fields))
        return _collected(path, chain(head, cells)) if is_wanted else None
    except UserError as error:
        logger.warning(f"If it gives labels or sets, they are not used: {error}")
        return None


def _json_table(path: Path) -> tuple[tuple[str, ...], Iterator[Cells]]:
    rows = _json_rows(path)
    first = next(rows, None)
    return (first[2], chain([first], rows)) if first else ((), rows)


def _json_rows(path: Path) -> Iterator[Cells]:
    for position, record in read_records(path):
        sets = {key: own for key, own in record.items() if is_mark(key) and isinstance(own, list)}
        marks = [(name, mark) for mark, own in sets.items() for name in _names_in(own)]
        if len(record) > 2 and all(
            isinstance(v, str) and is_plain_role(v) for v in record.values()
        ):
            marks = list(record.items())
        yield from ((str(path), position, ("id", "split"), pair) for pair in marks)
        if not (marks or sets):
            yield str(path), position, tuple(record), list(record.values())


def _names_in(value: object) -> list[str]:
    items = value if isinstance(value, list) else []
    return [str(item) for item in items if isinstance(item, str | int)]


def _kaldi_column(name: str) -> str | None:
    name = name.removesuffix(".txt")
    if name == "spk2utt":
        return "spk"
    is_labels = known_modality(name) == "label" and "." not in name
    return name.removeprefix("utt2") if is_labels else None


def _kaldi_rows(path: Path) -> Iterator[Cells]:
    names = "id", str(_kaldi_column(path.name))
    if path.name.startswith("utt2spk"):
        require_speakers_alone(path, numbered_rows(path))
    rows = speaker_rows(path) if path.name.startswith("spk2") else numbered_rows(path)
    return ((str(path), line, names, (key, " ".join(label.split()))) for key, label, line in rows)


def _list(path: Path) -> SideTable | None:
    """None if it is the transcript of a test.wav."""
    if paths_in(path.parent, lambda name: clip_name(name) == path.stem.casefold() != name):
        return None
    try:
        lines: Iterable[tuple[int, str]] = read_lines(path)
        if path.suffix == ".json":
            lines = enumerate(_names_in(parse_json(read_text(path), str(path))), 1)
        rows = Spool((number, {"id": line}, {}) for number, line in lines)
    except UserError as error:
        logger.warning(f"If it names the clips of a set, they are not held out: {error}")
        return None
    return SideTable(path, rows, ["id"], is_list=True)
