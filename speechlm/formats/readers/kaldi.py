"""Kaldi data directories, and a lone index such as FunASR's train_wav.scp."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.audio.resolver import Resolver
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import DERIVED_TABLE, DIALOGUE_FILE, known_modality, table_names
from speechlm.formats.datadir.plain_text import require_ids, require_plain_text
from speechlm.formats.datadir.tables import (
    REJECTED_FILE,
    Rejection,
    conflicts_in,
    numbered_rows,
    read_rejections,
    scan_table,
    unique_rows,
)
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.json_records import Record
from speechlm.formats.listing import paths_in
from speechlm.formats.readers.conversations import read_dialogues
from speechlm.formats.readers.entries import as_id
from speechlm.formats.readers.model_tags import Untagged, is_tagged, without_tags
from speechlm.formats.readers.names import stem_of, suffix_of
from speechlm.formats.spool import Row, Spool
from speechlm.text_files import note_input

logger = logging.getLogger(__name__)

_COMPANIONS = re.compile(r"segments|(spk2(?!utt$)|reco2)\w+")
_MAY_BE_TABLE = re.compile(r"(?!(stm|ctm)$)\w+(\.txt)?")
_SAVED_AS_TXT = re.compile(r"(text|spk2utt|utt2(spk|lang|split|uniq))\.txt")
"""As Notepad names them."""
_ID_FIRST = "an utterance's id, a space and its label"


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
    if known_modality(name) == "text":
        require_ids(path, values, conflicts)
    if name == "text":
        require_plain_text(path, values)
    if name == "utt2spk":
        require_speakers_alone(path, values.rows)
    rejected = [Rejection(key, path.name, why) for key, why in conflicts.items()]
    return Corpus({name: values}, rejected)


def require_speakers_alone(path: Path, rows: Iterable[Row]) -> None:
    """Of rows of (id, label, line). A further column would make one speaker several."""

    def has_more(label: str) -> bool:
        words = label.split()
        return len(words) > 1 and (
            bool(re.search(r"[\t\d]", label)) or any(word[0].islower() for word in words)
        )

    found = Spool((line, label) for _, label, line in rows if has_more(label))
    firsts = DiskSet.of(label.split()[0] for _, label in found)
    # With one first word, as in `Speaker 1` and `Speaker 2`, it is the rest that names them.
    if len(firsts) > 1 and len(DiskSet.of(label for _, label in found)) >= 1.5 * len(firsts):
        line, label = min(found)
        raise UserError(
            f"{path}:{line}: {label[:60]!r} seems to be a speaker and a further column, so one "
            "voice would count as several. Keep only each id and its speaker; if that is the "
            "whole name, join its words with `_`."
        )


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

    files, unread = {}, []
    for path in paths_in(directory, is_wanted):
        is_misnamed = resolve and _SAVED_AS_TXT.fullmatch(path.name)
        files[path.stem if is_misnamed and not path.with_suffix("").exists() else path.name] = path
    for name, path in files.items():
        if name == DIALOGUE_FILE:
            corpus.add(read_dialogues(path))
        elif name == REJECTED_FILE:
            corpus.rejected += read_rejections(path)
        elif name == "spk2utt":
            if "utt2spk" not in files and path.is_file():
                corpus.add(_speakers_in(path))
        elif is_table(path.name):
            corpus.add(read_table_as(name, path, resolve=resolve))
        elif path.is_file() and not DERIVED_TABLE.fullmatch(name):
            unread.append(path)
    if "spk2utt" in files:
        files.setdefault("utt2spk", files["spk2utt"])
    check_labels(corpus, files)
    _name_unread_tables(directory, unread, corpus)
    return corpus


def check_labels(corpus: Corpus, files: Mapping[str, Path]) -> None:
    """Speakers or marks that fit no utterance would be lost, and the split would not heed them."""
    ids = corpus.ids()
    for name, path in files.items():
        if not ids or name not in corpus.tables or known_modality(name) != "label":
            continue
        twice = (row.id for row in corpus.rejected if row.file == path.name)
        keys = DiskSet.of(corpus.tables[name]).union(twice)
        if keys and ids.isdisjoint(keys):
            order = "a speaker, a space and its ids" if "spk2utt" in path.name else _ID_FIRST
            raise UserError(
                f"{path} names no utterance: it has {min(keys)[:80]!r}, where the other tables "
                f"have {min(ids)[:80]!r}. Each line must be {order}."
            )
        if name == "utt2spk" and (unknown := ids.difference(keys)):
            logger.warning(
                f"{path} lacks {len(unknown)} utterance(s), such as {min(unknown)[:80]!r}. Each "
                "counts as a speaker of its own, so a split may put that voice into several sets."
            )


def untagged(corpus: Corpus) -> Corpus:
    """Of a corpus that was read as tables. A manifest's rows lose their tags one by one."""
    texts = corpus.tables.get("text", {})
    if not any(map(is_tagged, texts.values())):
        return corpus
    found = DiskTable((key, without_tags(text)) for key, text in texts.items())
    corpus.tables["text"] = DiskTable(
        (key, " ".join(one.text.split())) for key, one in found.items()
    )
    if any(one.language for one in found.values()):
        given, none = corpus.tables.get("utt2lang", {}), Untagged("")
        rows = ((key, given.get(key) or found.get(key, none).language) for key in corpus.ids())
        corpus.tables["utt2lang"] = DiskTable((key, as_id(name)) for key, name in rows)
    if faults := [Rejection(key, "text", one.fault) for key, one in found.items() if one.fault]:
        corpus = corpus.without(row.id for row in faults)
        corpus.rejected += faults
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


def speaker_rows(path: Path) -> Iterator[tuple[str, str, int]]:
    """Of a spk2utt, rows of (id, speaker, line)."""
    return ((key, name, line) for name, keys, line in numbered_rows(path) for key in keys.split())


def _speakers_in(path: Path) -> Corpus:
    speakers, conflicts = unique_rows(speaker_rows(path))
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
    files = {}
    stem = path.name.removesuffix(".gz").replace(".scp", "")
    for table in ("text", "segments", "utt2spk", "utt2lang"):
        own = table.join(stem.rsplit("wav", 1)) if "wav" in stem else stem + table
        names = [f"{own}.txt", own, f"{own}.gz", f"{own}.txt.gz", f"{stem}.{table}"]
        for name in [*names, f"{stem}.txt"] if table == "text" else names:
            if path.with_name(name).is_file():
                files[table] = path.with_name(name)
                corpus.add(read_table_as(table, files[table]))
                break
    check_labels(corpus, files)
    return corpus
