"""Kaldi data directories, and a lone index such as FunASR's train_wav.scp."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from speechlm.formats.audio.resolver import Resolver
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import DERIVED_TABLE, DIALOGUE_FILE, known_modality, table_names
from speechlm.formats.datadir.tables import (
    REJECTED_FILE,
    Rejection,
    conflicts_in,
    read_rejections,
    scan_table,
    unique_rows,
)
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.json_records import Record
from speechlm.formats.listing import paths_in
from speechlm.formats.readers.conversations import read_dialogues
from speechlm.formats.readers.names import stem_of, suffix_of
from speechlm.text_files import note_input, read_lines

logger = logging.getLogger(__name__)

_COMPANIONS = re.compile(r"segments|(spk2(?!utt$)|reco2)\w+")
_MAY_BE_TABLE = re.compile(r"(?!(spk2utt|stm|ctm)$)\w+(\.txt)?")


def is_kaldi_dir(directory: Path) -> bool:
    return any((directory / name).is_file() for name in ("wav.scp", "text", DIALOGUE_FILE))


def is_index(path: Path, record: Record) -> bool:
    # An index may hold commands, so a file is one only if its name says so.
    is_audio = known_modality(f"{stem_of(path.name)}.scp") is not None
    return not record and suffix_of(path.name) == "scp" and is_audio


def read_table_as(name: str, path: Path, *, resolve: bool = True) -> Corpus:
    values, conflicts = scan_table(path)
    if resolve and known_modality(name) == "audio":
        resolver = Resolver.for_index(path.parent, locations=values.values())
        values = DiskTable((key, resolver.resolve(value)) for key, value in values.items())
    rejected = [Rejection(key, path.name, why) for key, why in conflicts.items()]
    return Corpus({name: values}, rejected)


def read_kaldi_dir(directory: Path, *, derived: bool = False, resolve: bool = True) -> Corpus:
    """`derived` keeps features and durations; `resolve` makes audio paths absolute."""
    corpus = Corpus()
    names = table_names(directory)
    note_input(directory)

    def is_table(name: str) -> bool:
        if DERIVED_TABLE.fullmatch(name):
            return derived
        return name in names or bool(_COMPANIONS.fullmatch(name))

    def is_wanted(name: str) -> bool:
        return is_table(name) or name == REJECTED_FILE or bool(_MAY_BE_TABLE.fullmatch(name))

    unread = []
    for path in paths_in(directory, is_wanted):
        if path.name == DIALOGUE_FILE:
            corpus.add(read_dialogues(path))
        elif path.name == REJECTED_FILE:
            corpus.rejected += read_rejections(path)
        elif path.name == "text.txt" and "text" not in names and resolve:  # As Notepad names it.
            corpus.add(read_table_as("text", path))
        elif is_table(path.name):
            corpus.add(read_table_as(path.name, path, resolve=resolve))
        elif path.is_file() and not DERIVED_TABLE.fullmatch(path.name):
            unread.append(path)
    if "utt2spk" not in names and (directory / "spk2utt").is_file():
        corpus.add(_speakers_in(directory / "spk2utt"))
    _name_unread_tables(directory, unread, corpus)
    return corpus


def _name_unread_tables(directory: Path, unread: list[Path], corpus: Corpus) -> None:
    def begins_with_id(path: Path) -> bool:
        with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
            words = file.readline(1000).split()
            return len(words) > 1 and any(words[0] in table for table in corpus.tables.values())
        return False

    if names := [path.name for path in unread if begins_with_id(path)]:
        logger.warning(
            f"{directory}: not read, as the name gives no kind of table: {', '.join(names[:8])}. "
            "To use one, call it text.NAME if it holds text, or utt2NAME if it holds labels."
        )


def _speakers_in(path: Path) -> Corpus:
    lines = ((number, *line.split()) for number, line in read_lines(path))
    speakers, conflicts = unique_rows((key, name, n) for n, name, *keys in lines for key in keys)
    rejected = [
        Rejection(key, path.name, why) for key, why in conflicts_in(path, conflicts).items()
    ]
    return Corpus({"utt2spk": speakers}, rejected)


def read_kaldi_index(path: Path) -> Corpus:
    """An audio index, with the transcripts that are named after it."""
    if path.name == "wav.scp":
        return read_kaldi_dir(path.parent)
    corpus = read_table_as("wav.scp", path)
    note_input(path.parent)
    stem = path.name.removesuffix(".gz").replace(".scp", "")
    for table in ("text", "segments", "utt2spk", "utt2lang"):
        own = table.join(stem.rsplit("wav", 1)) if "wav" in stem else stem + table
        names = [f"{own}.txt", own, f"{own}.gz", f"{own}.txt.gz", f"{stem}.{table}"]
        for name in [*names, f"{stem}.txt"] if table == "text" else names:
            if path.with_name(name).is_file():
                corpus.add(read_table_as(table, path.with_name(name)))
                break
    return corpus
