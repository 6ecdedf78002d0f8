"""Giving utterances the speakers, sets and labels that the files beside their corpus have."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, groupby
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import MARKS_TABLE, may_be_blank, plain_label
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.listing import AUDIO_SUFFIXES
from speechlm.formats.readers.columns import column_tables
from speechlm.formats.readers.entries import as_id, as_speaker, joined_marks
from speechlm.formats.readers.names import role_of
from speechlm.formats.readers.repeats import agreed_cells
from speechlm.formats.readers.side_files import SideTable, side_tables_in
from speechlm.formats.readers.sources import Source, shown
from speechlm.formats.readers.utterance_names import CLIP_KINDS, UtteranceNames
from speechlm.formats.spool import Row, Spool, key_of, ordered

logger = logging.getLogger(__name__)


def join_side_tables(
    sets: Mapping[str, Corpus], tops: list[Path], others: list[Source], guessed: Collection[str]
) -> set[Path]:
    """What a manifest says stays, but not the speakers of the sets `guessed` from folders' names.

    Returns the files that were used.
    """
    wants_marks = len(sets) == 1 and MARKS_TABLE not in sets["train"].tables
    tables = list(side_tables_in(tops, others, with_lists=wants_marks))
    if all(table.is_list and table.role == "train" for table in tables):
        return set()
    used: set[Path] = set()
    # Speakers come first, since another table may give each speaker's set.
    first = _matched(filter(_gives_speakers, tables), sets, used)
    for role, corpus in sets.items():
        _add_speakers(corpus, _agreed(first, role, "speaker"), role in guessed)
    later = _matched((table for table in tables if not _gives_speakers(table)), sets, used)
    rows = ordered(chain(first, later))
    for role, corpus in sets.items():
        _add_labels(corpus, Spool(row for row in rows if row[1] == role))
    if wants_marks:
        named = Spool((key, mark) for key, *_, mark in rows if mark)
        if given := Spool(chain(named, _agreed(rows, "train", "set").items())):
            blanks = ((key, "") for key in sets["train"].ids())
            sets["train"].tables[MARKS_TABLE] = joined_marks(ordered(chain(blanks, given)))
    return used


def _gives_speakers(table: SideTable) -> bool:
    return "speaker" in table.fields and ("audio" in table.fields or "id" in table.fields)


def _matched(tables: Iterable[SideTable], sets: Mapping[str, Corpus], used: set[Path]) -> Spool:
    """Sorted rows of (id, role, place, fields, other cells, the set that the file is named for)."""
    names = UtteranceNames(sets)
    by_kind = defaultdict(list)

    def rows() -> Iterator[Row]:
        for table in tables:
            if not (found := _key_of(table, names)):
                continue
            field, kind = found
            used.add(table.path)
            by_kind[kind].append(table.path.name)
            folder, mark = table.path.parent, table.role
            for line, fields, columns in table.rows:
                place = f"{table.path}:{line}"
                for key, role in names.find(fields.get(field, ""), kind, folder):
                    yield key, role, place, fields, columns, mark

    matched = ordered(rows())
    for kind, files in by_kind.items():
        logger.info(f"Speakers, sets or labels are taken, by {kind}, from {shown(files)}.")
    return matched


def _key_of(table: SideTable, names: UtteranceNames) -> tuple[str, str] | None:
    """The field whose cells fit the most utterances, and what kind of name they are."""
    cells = {
        field: DiskSet.of(filter(None, (row[1].get(field) for row in table.rows)))
        for field in ("audio", "id", "speaker")
    }
    choices = [(field, kind) for field in ("audio", "id") for kind in CLIP_KINDS]
    of_speakers = [("id", "speaker")]
    has_one_row_each = "set" in table.fields and len(cells["speaker"]) == len(table.rows)
    if has_one_row_each or not _gives_speakers(table):  # Its `id` may only count the rows.
        of_speakers.append(("speaker", "speaker"))
    # The first wins a tie, as where clips and speakers are both numbered.
    is_of_speakers = re.search("(?i)speaker|spk", table.path.name) and not _gives_speakers(table)
    choices = of_speakers + choices if is_of_speakers else choices + of_speakers
    field, kind, unfit, fit = "", "", DiskSet.of(()), 0
    for one, way in choices:
        if len(cells[one]) > fit:
            lost = DiskSet.of(n for n in cells[one] if not names.find(n, way, table.path.parent))
            if len(cells[one]) - len(lost) > fit:
                field, kind, unfit, fit = one, way, lost, len(cells[one]) - len(lost)
    # A part of a corpus may come with the lists of the whole.
    has_clips = all(name.lower().endswith(AUDIO_SUFFIXES) for name in unfit)
    if table.is_list and not (fit >= max(len(unfit), 1) or (fit and has_clips)):
        return None
    if not fit:
        logger.warning(f"{table.path} is not used: no id, clip or speaker in it fits an utterance.")
        return None
    if unfit:
        logger.warning(
            f"{table.path}: {len(unfit)} line(s), such as {min(unfit)[:80]!r}, fit no clip or "
            "several."
        )
    return field, kind


def _agreed(rows: Spool, role: str, field: str) -> DiskTable:
    """Each utterance's speaker or set. The split rests on them, so a dispute stops it."""

    def values() -> Iterator[Row]:
        given = (
            (key, place, value)
            for key, own, place, fields, *_ in rows
            if own == role and (value := as_speaker(fields.get(field, "")))
        )
        for key, group in groupby(given, key_of):
            (_, first, value), *others = group
            for _, place, other in others:
                is_same_set = field == "set" and role_of(other) and role_of(other) == role_of(value)
                if not (is_same_set or plain_label(other) == plain_label(value)):
                    raise UserError(
                        f"{place} gives {key!r} the {field} {other[:40]!r}, but {first} gives it "
                        f"{value[:40]!r}. Correct one, or move its file out of the corpus."
                    )
            yield key, as_id(value)

    return DiskTable(values())


def _add_speakers(corpus: Corpus, given: DiskTable, is_guessed: bool) -> None:
    if not given:
        return

    def speaker(key: str) -> str:
        own = corpus.speaker(key)
        return given.get(key, own) if is_guessed or own == key else own

    speakers = corpus.tables["utt2spk"] = DiskTable((key, speaker(key)) for key in corpus.ids())
    if unknown := DiskSet.of(k for k, name in speakers.items() if name == k and k not in given):
        logger.warning(
            f"No file gives the speaker of {len(unknown)} utterance(s), such as "
            f"{min(unknown)[:80]!r}, so a split may put that voice into several sets."
        )


def _add_labels(corpus: Corpus, rows: Spool) -> None:
    disputed, example = 0, ""

    def joined() -> Iterator[Row]:
        nonlocal disputed, example
        for key, group in groupby(rows, key_of):
            own = [
                (place, as_id(fields.get("language", "")), columns)
                for _, _, place, fields, columns, _ in group
            ]
            language, filled, disputes = agreed_cells(own)
            for name, *_ in disputes:
                disputed, example = disputed + 1, example or f"{name} of {key!r}"
            blank = {name: "" for *_, columns in own for name in columns}
            yield key, (language, blank | filled)

    if not any(columns or "language" in fields for *_, fields, columns, _ in rows):
        return
    labels = DiskTable(joined())
    if disputed:
        logger.warning(f"{disputed} label(s) have two values and get neither, such as {example}.")
    every = Spool((key, *labels.get(key, ("", {}))) for key in corpus.ids())
    tables = column_tables(Spool((key, cells) for key, _, cells in every))
    if any(language for _, language, _ in every):
        tables["utt2lang"] = DiskTable((key, language) for key, language, _ in every)
    for name in filter(may_be_blank, tables):
        if corpus.tables.setdefault(name, tables[name]) is not tables[name]:
            logger.info(f"The corpus has {name} already, so its own is kept.")
