"""A data directory's content, for choosing from, joining and writing."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from speechlm.errors import UserError
from speechlm.formats.datadir import (
    DERIVED_TABLE,
    DIALOGUE_FILE,
    known_modality,
    may_be_blank,
    recording_of,
    write_data_dir,
)
from speechlm.formats.datadir.dialogues import Turn, write_dialogues
from speechlm.formats.datadir.tables import REJECTED_FILE, Rejection, write_rejections
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.spool import Row, Spool, key_of, ordered

logger = logging.getLogger(__name__)


@dataclass
class Corpus:
    """The readers fill it with `DiskTable`s, which answer fastest to ids in ascending order."""

    tables: dict[str, Mapping[str, str]] = field(default_factory=dict)
    """By file name, as in a Kaldi directory, but without spk2utt."""
    dialogues: Mapping[str, list[Turn]] = field(default_factory=dict)
    rejected: list[Rejection] = field(default_factory=list)
    fates: dict[str, str] = field(default_factory=dict)
    """For each column of the manifest, its table, or why it has none."""

    def keyed_by(self, name: str) -> Literal["utterance", "recording", "speaker"]:
        if name.startswith("spk2") or name == "cmvn.scp":
            return "speaker"
        if name.startswith("reco2") or name == "wav.scp":
            return "recording" if "segments" in self.tables else "utterance"
        return "utterance"

    def _content(self, needed: bool = False) -> list[Mapping[str, str]]:
        """The tables that hold each utterance's audio or text."""
        return [
            table
            for name, table in self.tables.items()
            if self.keyed_by(name) == "utterance"
            and (name == "segments" or known_modality(name) in ("audio", "text"))
            and not (needed and may_be_blank(name) and self.content_names())
        ]

    def content_names(self) -> set[str]:
        """The tables in which every utterance needs a value."""
        names = {name for name in self.tables if known_modality(name) in ("audio", "text")}
        return {name for name in names if not may_be_blank(name)}

    def ids(self) -> DiskSet:
        return DiskSet.of(self.dialogues).union(*self._content())

    def complete_ids(self) -> DiskSet:
        """Those with a value in every audio and text table."""
        ids = self.ids()
        for table in self._content(needed=True):
            ids = DiskSet.of(filter(table.get, ids))
        if "segments" in self.tables:
            ids = DiskSet.of(filter(self.location, ids))
        return ids

    def recording(self, key: str) -> str:
        if "segments" not in self.tables:
            return key
        return recording_of(self.tables["segments"].get(key, ""))

    def location(self, key: str) -> str:
        return self.tables.get("wav.scp", {}).get(self.recording(key), "")

    def text(self, key: str) -> str:
        return self.tables.get("text", {}).get(key, "")

    def places(self) -> Iterator[tuple[str, str]]:
        """Each id with what any manifest calls its audio; or, if it has none, with its words."""
        segments, texts = self.tables.get("segments", {}), self._content(needed=True)
        for key in self.ids():
            if location := self.location(key):
                span = re.sub(r"(\.[0-9]*?)0*\b", r"\1", segments.get(key, "_ 0 -1"))
                yield key, " ".join([location, *(word.rstrip(".") for word in span.split()[1:])])
            else:
                yield key, repr(self.dialogues.get(key) or [table.get(key) for table in texts])

    def speaker(self, key: str) -> str:
        """As in Kaldi, an utterance of an unknown speaker is its own speaker."""
        return self.tables.get("utt2spk", {}).get(key) or key

    def speakers(self) -> DiskTable:
        """The speaker of every utterance."""
        ids, known = self.ids(), self.tables.get("utt2spk", {})
        if isinstance(known, DiskTable) and known.keys() == ids and all(known.values()):
            return known
        return DiskTable((key, known.get(key) or key) for key in ids)

    def select(self, ids: Iterable[str]) -> "Corpus":
        """Those utterances, with the recordings and speakers that they need."""
        chosen = DiskSet.of(ids)
        keys = {"utterance": chosen}
        for kind, owner in (("recording", self.recording), ("speaker", self.speaker)):
            if any(self.keyed_by(name) == kind for name in self.tables):
                keys[kind] = DiskSet.of(map(owner, chosen))
        tables: dict[str, Mapping[str, str]] = {
            name: DiskTable(_rows_of(table, keys[self.keyed_by(name)]))
            for name, table in self.tables.items()
        }
        dialogues = DiskTable(_rows_of(self.dialogues, chosen)) if self.dialogues else {}
        listed = {key for key in sorted(row.id for row in self.rejected) if key in chosen}
        rejected = [row for row in self.rejected if row.id in listed]
        return Corpus(tables, dialogues, rejected, dict(self.fates))

    def without(self, ids: Iterable[str]) -> "Corpus":
        """The other utterances, and every rejection that is not about these."""
        everything = self.ids().union(row.id for row in self.rejected)
        return self.select(everything.difference(ids))

    def prefixed(self, prefix: str) -> "Corpus":
        """With longer ids for its utterances and recordings."""

        def renamed(name: str, key: str, value: Any) -> Row:
            is_id = name == "segments" or (name == "utt2spk" and value == key)
            return prefix + key, prefix + value if is_id else value

        def table_of(name: str, table: Mapping[str, Any]) -> Mapping[str, Any]:
            if self.keyed_by(name) == "speaker":
                return table
            return DiskTable(renamed(name, *item) for item in table.items())

        tables = {name: table_of(name, table) for name, table in self.tables.items()}
        rejected = [row._replace(id=prefix + row.id) for row in self.rejected]
        return Corpus(tables, table_of(DIALOGUE_FILE, self.dialogues), rejected, self.fates)

    def write(self, directory: Path) -> None:
        write_data_dir(directory, {**self.tables, "utt2spk": self.speakers()})
        if self.dialogues:
            write_dialogues(directory / DIALOGUE_FILE, self.dialogues)
        if self.rejected:
            write_rejections(directory / REJECTED_FILE, sorted(self.rejected))


def _rows_of(table: Mapping[str, Any], keys: Iterable[str]) -> Iterator[tuple[str, Any]]:
    return ((key, value) for key in keys if (value := table.get(key)) is not None)


def combine(parts: Iterable[tuple[Path, Corpus]]) -> Corpus:
    """Join corpora. An id may occur in several only if it means the same in all."""
    joined = Corpus()
    sources: list[tuple[Path, set[str]]] = []

    def poured() -> Iterator[Row]:
        for number, (path, corpus) in enumerate(parts):
            tables: dict[str, Mapping[str, Any]] = {**corpus.tables, "utt2spk": corpus.speakers()}
            tables[DIALOGUE_FILE] = corpus.dialogues
            sources.append((path, set(tables)))
            joined.rejected += corpus.rejected
            joined.fates |= corpus.fates
            for name, table in tables.items():
                yield from ((key, value, number, name) for key, value in table.items())

    # All in one spool: a corpus in a thousand parts could not keep each one's files open.
    spool = Spool(poured())

    def rows_of(wanted: str) -> Iterator[Row]:
        for key, value, number, name in spool:
            if name == wanted:
                yield key, value, number
            elif (wanted, name) == ("segments", "wav.scp") and wanted not in sources[number][1]:
                yield key, f"{key} 0 -1", number
            elif name == "utt2spk" and may_be_blank(wanted) and wanted not in sources[number][1]:
                yield key, "", number

    paths = [path for path, _ in sources]
    for name in sorted({name for _, names in sources for name in names}):
        lacking = [path for path, names in sources if name not in names]
        if lacking and DERIVED_TABLE.fullmatch(name):
            logger.info(f"{name} is to be computed again, because {lacking[0]} has none.")
            continue
        table = DiskTable(_agreed(ordered(rows_of(name)), paths, name))
        if name == DIALOGUE_FILE:
            joined.dialogues = table
        else:
            joined.tables[name] = table
    return joined


def _agreed(rows: Iterable[Row], paths: list[Path], name: str) -> Iterator[tuple[str, Any]]:
    """Each id once, from sorted rows of (id, value, number of the source)."""
    for key, group in groupby(rows, key_of):
        (_, value, _), *later = group
        for _, other, number in later:
            if may_be_blank(name) and not (value and other):
                value = value or other
            elif other != value:
                raise UserError(
                    f"{paths[number] / name}: the id {key!r} has other content in an earlier "
                    "source. Make the ids distinct, for example with utils/copy_data_dir.sh "
                    "--utt-prefix."
                )
        yield key, value
