"""From the rows of manifests to Kaldi tables: ids, duplicates and segments."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, pairwise
from os.path import basename
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio import AudioSource
from speechlm.formats.audio.locations import is_command, is_mixture, split_archive
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import MARKS_TABLE, format_segment
from speechlm.formats.datadir.tables import Rejection, conflict_reason, unique_rows
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.readers.channels import numbering
from speechlm.formats.readers.columns import MAX_COLUMNS, add_columns, question_in
from speechlm.formats.spool import Row, Spool, key_of, ordered
from speechlm.storage import digest


@dataclass
class Entry:
    """One row of a manifest."""

    manifest: str
    position: int
    """Its line; or its number, where the file is one JSON document."""
    id: str = ""
    """If empty, one is made from the name of the audio file."""
    audio: AudioSource | None = None
    text: str | None = None
    speaker: str = ""
    language: str = ""
    set: str = ""
    fault: str = ""
    """Why there is no audio. The text is kept, so that a test set does not shrink."""
    channel: int | None = None
    """As the manifest counts it; `audio` has the one that is counted from 0."""
    columns: dict[str, str] = field(default_factory=dict)
    """Its other cells, by name."""
    fates: dict[str, str] = field(default_factory=dict)
    """What becomes of each cell that is not among `columns`."""

    def packed(self) -> tuple[Any, ...]:
        """Without `fates`, and as built-in values, which a spool stores many times faster."""
        manifest, position, key, audio, *rest, _ = vars(self).values()
        return manifest, position, key, audio and tuple(audio), *rest

    @classmethod
    def unpacked(cls, values: tuple[Any, ...]) -> "Entry":
        entry = cls(*values)
        entry.audio = entry.audio and AudioSource._make(entry.audio)
        return entry


class _Entries:
    """Entries on disk, with what holds for them as a whole."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.manifests: dict[str, int] = {}
        self.fates: dict[str, str] = {}
        self.columns: dict[str, bool] = {}
        """For each, whether it has a value anywhere."""
        self.has_faults = self.has_marks = self.has_languages = False
        self._rows = Spool(self._checked(entry).packed() for entry in entries)

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry.unpacked, self._rows)

    def _checked(self, entry: Entry) -> Entry:
        if entry.audio and (fault := _location_fault(entry.audio.location)):
            entry.audio, entry.fault = None, fault
        self.manifests.setdefault(entry.manifest, len(self.manifests))
        self.has_faults |= bool(entry.fault)
        self.has_marks |= bool(entry.set)
        self.has_languages |= bool(entry.language)
        self.fates |= entry.fates
        for name, value in entry.columns.items():
            if name in self.columns or len(self.columns) < 10 * MAX_COLUMNS:
                self.columns[name] = bool(value or self.columns.get(name))
        return entry

    @cached_property
    def file_ids(self) -> DiskTable:
        return _ids_for_files(DiskSet.of(entry.audio.location for entry in self if entry.audio))


def corpus_of(entries: Iterable[Entry]) -> Corpus:
    """Shards count as one file, so that ids made from file names differ across all of them."""
    seen = _Entries(entries)
    rows = ordered(_with_ids(seen))
    if question_in(seen.columns):
        rows = ordered(_one_id_a_question(rows))
    table, conflicts = unique_rows(rows, lambda row: _place(_entry(row)))
    corpus = Corpus(rejected=_listed(conflicts, len(table)), fates=seen.fates)
    kept = table.rows
    if seen.has_faults:
        corpus.rejected += [
            Rejection(key, basename(entry.manifest), f"{entry.fault} [{basename(_place(entry))}]")
            for key, entry in _entries(kept)
            if entry.fault
        ]
        # With neither audio nor text, a row is something else, such as a line of totals.
        kept = Spool(row for row in kept if _entry(row).text or not _entry(row).fault)
    _add_tables(corpus, kept, seen)
    if seen.columns:
        cells = Spool((key, entry.columns) for key, entry in _entries(kept))
        add_columns(corpus, cells, seen.columns)
    if seen.has_marks:  # Of every row: a repeat or a conflict may be marked too.
        corpus.tables[MARKS_TABLE] = DiskTable(
            (key, "+".join(sorted({as_id(entry.set) for entry in map(_entry, own) if entry.set})))
            for key, own in groupby(rows, key_of)
        )
    return corpus


def _with_ids(entries: _Entries) -> Iterator[Row]:
    """Rows of (id, (audio, text, speaker, question), number, packed entry), for `unique_rows`."""
    from_zero = numbering(
        entries.fates,
        ((e.audio.location, e.channel) for e in entries if e.audio and e.channel is not None),
    )
    has_questions = bool(question_in(entries.columns))
    for number, entry in enumerate(entries):
        if entry.audio and entry.channel is not None:
            channel = from_zero(entry.audio.location, entry.channel)
            entry.audio = entry.audio._replace(channel=channel)
        question = question_in(entry.columns) if has_questions else ()
        content = entry.audio and tuple(entry.audio), entry.text, entry.speaker, question
        yield as_id(entry.id) or _made_id(entry, entries), content, number, entry.packed()


def _entry(row: Row) -> Entry:
    return Entry.unpacked(row[-1])


def _entries(rows: Iterable[Row]) -> Iterator[tuple[str, Entry]]:
    return ((row[0], _entry(row)) for row in rows)


def _made_id(entry: Entry, entries: _Entries) -> str:
    if entry.audio is None:
        part = entries.manifests[entry.manifest]
        return f"part{part}-line{entry.position}".removeprefix("part0-")
    location, start, end, channel = entry.audio
    key = entries.file_ids[location] + ("" if channel is None else f"-ch{channel}")
    if (start, end) == (0.0, None):
        return key
    return f"{key}-{start * 1000:08.0f}-" + ("end" if end is None else f"{end * 1000:08.0f}")


def _one_id_a_question(rows: Spool) -> Iterator[Row]:
    """Several questions about one clip are several utterances, though its name gives one id."""
    for key, group in groupby(rows, key_of):
        own = list(group)
        questions = [content[-1] for _, content, _, _ in own]
        differ = len(set(questions)) > 1
        for question, row in zip(questions, own, strict=True):
            suffix = f"-{digest(question)[:8]}" if differ and not _entry(row).id else ""
            yield key + suffix, *row[1:]


def _listed(conflicts: list[tuple[Row, Row]], kept: int) -> list[Rejection]:
    rejected, across_files = [], []
    for pair in conflicts:
        (key, first), (_, other) = _entries(pair)
        if first.manifest == other.manifest:
            reason = conflict_reason(key, _place(first), other.position)
        else:
            across_files.append(reason := conflict_reason(key, _place(first), _place(other)))
        rejected.append(Rejection(key, basename(first.manifest), reason))
    if len(across_files) > 1 + kept / 10:
        raise UserError(
            f"{across_files[0]}, and so are {len(across_files) - 1} more. If each manifest counts "
            "its rows anew, make the ids distinct or remove that column."
        )
    return rejected


def _place(entry: Entry) -> str:
    return f"{entry.manifest}:{entry.position}"


def _add_tables(corpus: Corpus, kept: Spool, seen: _Entries) -> None:
    tables = corpus.tables
    audio = Spool((key, source) for key, (source, *_), _, _ in kept if source)
    if any(source[1:] != (0.0, None, None) for _, source in audio):
        ids = seen.file_ids
        tables["segments"] = DiskTable(
            (key, format_segment(ids[source[0]], source)) for key, source in audio
        )
        locations = DiskSet.of(source[0] for _, source in audio)
        tables["wav.scp"] = DiskTable((ids[location], location) for location in locations)
    elif audio or seen.has_faults:
        tables["wav.scp"] = DiskTable((key, source[0]) for key, source in audio)
    texts = DiskTable(
        (key, " ".join(text.replace("\0", " ").split()))
        for key, (_, text, _, _), _, _ in kept
        if text is not None
    )
    if texts:
        tables["text"] = texts
    if seen.manifests:
        tables["utt2spk"] = DiskTable(
            (key, as_id(speaker) or key) for key, (_, _, speaker, _), _, _ in kept
        )
    if seen.has_languages:
        tables["utt2lang"] = DiskTable(
            (key, as_id(entry.language)) for key, entry in _entries(kept)
        )


def _location_fault(location: str) -> str:
    # Written to wav.scp, a command would be run.
    if is_command(location):
        return f"commands are run only from wav.scp, not from a manifest ({location})"
    if re.search(r"[\0\r\n\ud800-\udfff]", location) or location != location.strip():
        return f"wav.scp cannot hold the audio file's name ({location!r}; rename the file)"
    return ""


def as_id(name: str) -> str:
    return re.sub(r"[\s\0\ufeff\ud800-\udfff]+", "_", name.strip())


def _ids_for_files(paths: DiskSet) -> DiskTable:
    """A distinct id for each path: its stem, with its folders and then a hash where needed."""
    ids = DiskTable((path, _stem(path)) for path in paths)
    for with_hash in (False, True):
        by_id = ordered((key, path) for path, key in ids.items())
        if by_id.strictly_in_order:
            break
        shared = DiskSet.of(key for (key, _), (other, _) in pairwise(by_id) if key == other)
        root = common_folder(paths)
        ids = DiskTable(
            (path, _long_id(path.removeprefix(root), with_hash) if key in shared else key)
            for key, path in by_id
        )
    return ids


def _stem(location: str) -> str:
    if is_mixture(location):
        return f"mix-{digest(location)}"
    path, offset, _ = split_archive(location)
    stem = as_id(os.path.splitext(basename(path))[0]) or "_"
    return stem if offset is None else f"{stem}-{offset}"


def _long_id(relative: str, with_hash: bool) -> str:
    key = as_id(os.path.splitext(relative)[0].replace("/", "-"))
    return f"{key}-{hashlib.sha256(os.fsencode(relative)).hexdigest()[:8]}" if with_hash else key


def common_folder(paths: Iterable[str]) -> str:
    """With a final slash; or empty, if no path is absolute."""
    root = ""
    for path in filter(os.path.isabs, paths):
        if not (root and path.startswith(root)):
            folder = os.path.dirname(path)
            root = os.path.join(os.path.commonpath([root or folder, folder]), "")
    return root
