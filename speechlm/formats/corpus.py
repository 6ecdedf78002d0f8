"""A data directory's content, for choosing from, joining and writing."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, groupby
from pathlib import Path
from typing import Any, Literal

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.audio.locations import UNWRITABLE, parts_of, source_of, with_parts
from speechlm.formats.datadir import (
    DERIVED_TABLE,
    DIALOGUE_FILE,
    is_optional_audio,
    known_modality,
    may_be_blank,
    parse_segment,
    recording_of,
    write_data_dir,
)
from speechlm.formats.datadir.dialogues import is_written, write_dialogues
from speechlm.formats.datadir.messages import Turn
from speechlm.formats.datadir.tables import REJECTED_FILE, Rejection, write_rejections
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.spool import Row, Spool, key_of, ordered

logger = logging.getLogger(__name__)

Affixes = tuple[str, str]
"""A prefix and a suffix."""


@dataclass
class Corpus:
    """The readers fill it with `DiskTable`s, which answer fastest to ids in ascending order."""

    tables: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """By file name, as in a Kaldi directory, but without spk2utt. A dialogue is a list of turns."""
    rejected: list[Rejection] = field(default_factory=list)

    def keyed_by(self, name: str) -> Literal["utterance", "recording", "speaker"]:
        if name.startswith("spk2") or name == "cmvn.scp":
            return "speaker"
        if name.startswith("reco2") or name == "wav.scp":
            return "recording" if "segments" in self.tables else "utterance"
        return "utterance"

    def _content_tables(self) -> set[str]:
        return {name for name in self.tables if known_modality(name) not in ("label", None)}

    def content_names(self) -> set[str]:
        """The tables in which every utterance needs a value."""
        names = self._content_tables()
        return {name for name in names if not may_be_blank(name)} or names

    def ids(self) -> DiskSet:
        names = [name for name in self._content_tables() if self.keyed_by(name) == "utterance"]
        return DiskSet.of(self.tables.get("segments", {})).union(
            *map(self.tables.__getitem__, names)
        )

    def complete_ids(self) -> DiskSet:
        """Those with a value in every audio and text table, and dialogues that need none."""
        ids = self.ids()
        for name in self.content_names():
            value_of = self.location if name == "wav.scp" else self.tables[name].get
            if not is_optional_audio(name, self.tables[name]):
                ids = DiskSet.of(filter(value_of, ids))
        dialogues = self.tables.get(DIALOGUE_FILE, {}).items()
        return ids.union(k for k, turns in dialogues if is_written(turns) and not self.location(k))

    def recording(self, key: str) -> str:
        if "segments" not in self.tables:
            return key
        return recording_of(self.tables["segments"].get(key, ""))

    def location(self, key: str) -> str:
        return self.tables.get("wav.scp", {}).get(self.recording(key), "")

    def source(self, key: str) -> AudioSource | AudioError:
        """An utterance's audio, or why it has none."""
        if not (location := self.location(key)):
            return AudioError("wav.scp has no recording for it")
        if "segments" not in self.tables:
            return AudioSource(location)
        try:
            return parse_segment(self.tables["segments"][key], self.tables["wav.scp"])
        except AudioError as error:
            return error

    def first_clip(self, key: str) -> AudioSource:
        """Of a conversation. Its location is empty if there is none."""
        turns = self.tables.get(DIALOGUE_FILE, {}).get(key, [])
        return source_of(next((clip for _, kind, clip in turns if kind == "audio"), ""))

    def heard_in(self, key: str) -> str:
        """The location of an utterance, or else of its conversation's first clip."""
        return self.location(key) or self.first_clip(key).location

    def text(self, key: str) -> str:
        return self.tables.get("text", {}).get(key, "")

    def places(self) -> Iterator[tuple[str, str]]:
        """Each id with what any manifest calls its audio; or, if it has none, with its words."""
        names = sorted(self.content_names())
        for key in self.ids():
            if location := self.location(key):
                yield key, f"{location} {self.source(key)}"
            else:
                yield key, repr([self.tables[name].get(key) for name in names])

    def speaker(self, key: str) -> str:
        """As in Kaldi, an utterance of an unknown speaker is its own speaker."""
        return self.tables.get("utt2spk", {}).get(key) or key

    def speakers(self) -> DiskTable:
        """The speaker of every utterance."""
        return DiskTable((key, self.speaker(key)) for key in self.ids())

    def _audio_tables(self) -> list[str]:
        return [name for name in self.tables if known_modality(name) == "audio"]

    def audio_files(self) -> Iterator[str]:
        """Every location in its tables and dialogues; of a mixture, those of its tracks."""
        dialogues = self.tables.get(DIALOGUE_FILE, {}).values()
        spoken = (clip for turns in dialogues for _, kind, clip in turns if kind == "audio")
        locations = chain(*(self.tables[name].values() for name in self._audio_tables()), spoken)
        return chain.from_iterable(map(parts_of, filter(None, locations)))

    def move_audio(self, moved: Callable[[str], str], faults: Mapping[str, str]) -> None:
        """Give each of `audio_files` its new place, and list what needs one that has a fault."""

        def list_if_faulty(key: str, table: str, location: str) -> None:
            if fault := next(filter(None, map(faults.get, parts_of(location))), None):
                self.rejected.append(Rejection(key, table, fault))

        def with_moved(key: str, turns: list[Turn]) -> Iterator[Turn]:
            for role, modality, content in turns:
                if modality == "audio":
                    list_if_faulty(key, DIALOGUE_FILE, content)
                    content = with_parts(content, moved)
                yield role, modality, content

        if dialogues := self.tables.get(DIALOGUE_FILE):
            rows = ((key, list(with_moved(key, turns))) for key, turns in dialogues.items())
            self.tables[DIALOGUE_FILE] = DiskTable(rows)
        for name in self._audio_tables():
            table = self.tables[name]
            for key in self.ids() if faults else ():
                location = self.location(key) if name == "wav.scp" else table.get(key, "")
                list_if_faulty(key, name, location)
            self.tables[name] = DiskTable((key, with_parts(at, moved)) for key, at in table.items())

    def add(self, part: "Corpus") -> None:
        """Further tables about the same utterances. They replace those of the same name."""
        self.tables |= part.tables
        self.rejected += part.rejected

    def select(self, ids: Iterable[str]) -> "Corpus":
        """Those utterances, with the recordings and speakers that they need."""
        chosen = DiskSet.of(ids)
        owners = {"recording": self.recording, "speaker": self.speaker}
        part = Corpus(rejected=[row for row in sorted(self.rejected) if row.id in chosen])
        for name, table in self.tables.items():
            owner = owners.get(self.keyed_by(name))
            keys = DiskSet.of(map(owner, chosen)) if owner else chosen
            part.tables[name] = DiskTable((key, table[key]) for key in keys if key in table)
        return part

    def without(self, ids: Iterable[str]) -> "Corpus":
        """The other utterances, and every rejection that is not about these."""
        everything = self.ids().union(row.id for row in self.rejected)
        return self.select(everything.difference(ids))

    def renamed(self, utterance: Affixes, speaker: Affixes, recording: str = "") -> "Corpus":
        """With longer ids and speakers. Recordings get only a prefix."""
        affixes = {"utterance": utterance, "speaker": speaker, "recording": (recording, "")}

        def rows(name: str) -> Iterator[Row]:
            for key, value in self.tables[name].items():
                if name == "segments":
                    value = recording + value
                elif name == "utt2spk":  # An unknown speaker follows the utterance's new id.
                    value = key.join(utterance) if value in (key, "") else value.join(speaker)
                yield key.join(affixes[self.keyed_by(name)]), value

        rejected = [row._replace(id=row.id.join(utterance)) for row in self.rejected]
        return Corpus({name: DiskTable(rows(name)) for name in self.tables}, rejected)

    def write(self, directory: Path) -> None:
        for path in filter(UNWRITABLE.search, self.audio_files()):
            raise UserError(
                f"the path {path!a} is not UTF-8, or has a line break, so no table can hold it. "
                "Rename that folder or file."
            )
        tables = self.tables | {"utt2spk": self.speakers()}
        dialogues = tables.pop(DIALOGUE_FILE, None)
        write_data_dir(directory, tables)
        if dialogues:
            write_dialogues(directory / DIALOGUE_FILE, dialogues)
        if self.rejected:
            write_rejections(directory / REJECTED_FILE, sorted(self.rejected))


def combine(parts: Iterable[tuple[Path, Corpus]]) -> Corpus:
    """Join corpora. An id may occur in several only if it means the same in all."""
    joined = Corpus()
    sources: list[tuple[Path, set[str]]] = []

    def poured() -> Iterator[Row]:
        for number, (path, corpus) in enumerate(parts):
            tables = corpus.tables | {"utt2spk": corpus.speakers()}
            sources.append((path, set(tables)))
            joined.rejected += corpus.rejected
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
        joined.tables[name] = DiskTable(_agreed(ordered(rows_of(name)), paths, name))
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
