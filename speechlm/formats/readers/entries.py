"""From a manifest's entries to Kaldi tables: ids, duplicates and segments."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, groupby, islice, repeat
from operator import itemgetter
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.audio import AudioSource
from speechlm.formats.audio.locations import is_command, is_mixture, split_archive
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import MARKS_TABLE, format_segment
from speechlm.formats.datadir.duplicates import without_duplicates
from speechlm.formats.datadir.tables import Rejection, conflict_reason, warn_of_repeats
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.readers.channels import numbering
from speechlm.formats.readers.columns import MAX_COLUMNS, Columns, question_in, tables_of
from speechlm.formats.spool import Row, Spool, key_of, ordered
from speechlm.storage import digest

CHANNEL = "not needed, as no row picks a channel"
"""The fate of that column until a row does."""


@dataclass(slots=True)
class Entry:
    position: int
    """The line of the manifest; or the item's number, where the file is one JSON document."""
    id: str = ""
    """If empty, one is made from the name of the audio file."""
    audio: AudioSource | None = None
    text: str | None = None
    speaker: str = ""
    language: str = ""
    set: str = ""
    fault: str = ""
    """Why there is no audio. The text is kept, so that a test set does not shrink."""
    columns: Columns = ()
    channel: int | None = None
    """As the manifest counts it; `audio` has the one that is counted from 0."""
    fates: Mapping[str, str] | None = None
    """What became of the manifest's columns that are not among `columns`."""

    def as_row(self) -> Row:
        audio = self.audio and tuple(self.audio)
        labels = self.speaker, self.language, self.set
        return (
            self.position,
            self.id,
            audio,
            self.text,
            *labels,
            self.fault,
            self.columns,
            self.channel,
        )

    @classmethod
    def from_row(cls, row: Row) -> "Entry":
        return cls(row[0], row[1], row[2] and AudioSource._make(row[2]), *row[3:])


def as_id(name: str) -> str:
    return re.sub(r"[\s\0\ufeff\ud800-\udfff]+", "_", name.strip())


def _stem(location: str) -> str:
    if is_mixture(location):
        return f"mix-{digest(location)}"
    path, offset, _ = split_archive(location)
    stem = as_id(os.path.splitext(os.path.basename(path))[0]) or "_"
    return stem if offset is None else f"{stem}-{offset}"


def ids_for_files(paths: Iterable[str]) -> DiskTable:
    """A distinct id for each path: its stem, with its folders and then a hash where needed."""
    distinct = DiskSet.of(paths)
    ids = DiskTable((path, _stem(path)) for path in distinct)
    for with_hash in (False, True):
        by_id = ordered((key, path) for path, key in ids.items())
        if by_id.strictly_in_order:
            break
        ids = DiskTable(_lengthened(by_id, common_folder(distinct), with_hash))
    return ids


def common_folder(paths: Iterable[str]) -> str:
    """With a final slash; or empty, if no path is absolute."""
    root = ""
    for path in filter(os.path.isabs, paths):
        if not (root and path.startswith(root)):
            folder = os.path.dirname(path)
            root = os.path.join(os.path.commonpath([root or folder, folder]), "")
    return root


def _lengthened(by_id: Spool, root: str, with_hash: bool) -> Iterator[tuple[str, str]]:
    """Each path with its id, or with a longer one where that is shared."""
    for key, rows in groupby(by_id, key_of):
        paths = (path for _, path in rows)
        head = list(islice(paths, 2))
        if len(head) == 1:
            yield head[0], key
            continue
        for path in chain(head, paths):
            relative = path.removeprefix(root)
            longer = as_id(os.path.splitext(relative)[0].replace("/", "-"))
            if with_hash:
                longer += "-" + hashlib.sha256(os.fsencode(relative)).hexdigest()[:8]
            yield path, longer


def _is_whole(audio: Row) -> bool:
    return audio[1:] == (0.0, None, None)


def _made_id(place: tuple[int, int], audio: Row | None, file_id: str) -> str:
    if audio is None:
        return f"part{place[0]}-line{place[1]}".removeprefix("part0-")
    _, start, end, channel = audio
    key = file_id if channel is None else f"{file_id}-ch{channel}"
    if (start, end) == (0.0, None):
        return key
    return f"{key}-{start * 1000:08.0f}-{'end' if end is None else f'{end * 1000:08.0f}'}"


def _location_fault(location: str) -> str:
    # Written to wav.scp, a command would be run.
    if is_command(location):
        return f"commands are run only from wav.scp, not from a manifest ({location})"
    if re.search(r"[\0\r\n\ud800-\udfff]", location) or location != location.strip():
        return f"wav.scp cannot hold the audio file's name ({location!r}; rename the file)"
    return ""


def corpus_of(entries: Iterable[Entry], manifest: Path) -> Corpus:
    return corpus_of_many([(manifest, entries)])


def corpus_of_many(manifests: Iterable[tuple[Path, Iterable[Entry]]]) -> Corpus:
    """As if they were one file, so that ids made from file names differ across all of them."""
    seen = _Seen()
    entries = Spool(row for manifest in manifests for row in seen.rows(*manifest))
    if seen.has_channels:
        entries = _with_channels(entries, seen)
    rows = ordered(_keyed(entries, seen))
    if seen.has_questions and not rows.strictly_in_order:
        rows = ordered(_by_question(rows))
    table, found = without_duplicates(rows)

    def at(row: Row) -> str:
        return f"{seen.paths[row[3][0]]}:{row[3][1]}"

    if found.first_repeat:
        warn_of_repeats(found.first_repeat[0], at(found.first_repeat), found.repeats)
    listed, across = {}, []
    for first, _, last in found.conflicts:
        is_apart = first[3][0] != last[3][0]
        reason = conflict_reason(first[0], at(first), at(last) if is_apart else last[3][1])
        listed[first[0]] = Rejection(first[0], seen.paths[first[3][0]].name, reason)
        across += [reason] * is_apart
    kept = table.rows
    if 10 * len(across) > len(kept) + 10:
        raise UserError(
            f"{across[0]}, and so are {len(across) - 1} more. If each manifest counts its rows "
            "anew, make the ids distinct or remove that column."
        )
    if seen.has_faults:
        for key, _, _, (number, line), *_, fault in filter(itemgetter(-1), kept):
            name = seen.paths[number].name
            listed[key] = Rejection(key, name, f"{fault} [{name}:{line}]")
        kept = Spool(filter(_is_utterance, kept))
    corpus = _tables_of(kept, seen)
    if seen.has_marks:  # Of every row: a repeat or a conflict may be marked too.
        corpus.tables[MARKS_TABLE] = DiskTable(
            (key, "+".join(sorted({as_id(row[6]) for row in own} - {""})))
            for key, own in groupby(rows, key_of)
        )
    corpus.rejected = list(listed.values())
    return corpus


@dataclass
class _Seen:
    """What holds for the entries as a whole."""

    paths: list[Path] = field(default_factory=list)
    fates: dict[str, str] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    """Those that hold a value, each with one."""
    has_faults: bool = False
    has_marks: bool = False
    has_channels: bool = False
    needs_file_ids: bool = False

    @property
    def has_questions(self) -> bool:
        return bool(question_in(tuple(self.columns.items())))

    def rows(self, path: Path, entries: Iterable[Entry]) -> Iterator[Row]:
        """Each entry as a row, with the manifest's number before it."""
        self.paths.append(path)
        fates = None
        for entry in entries:
            if entry.audio and (fault := _location_fault(entry.audio.location)):
                entry.audio, entry.fault = None, fault
            self.has_faults |= bool(entry.fault)
            self.has_marks |= bool(entry.set)
            self.has_channels |= entry.channel is not None
            if entry.audio and not (entry.id.strip() and _is_whole(entry.audio)):
                self.needs_file_ids = True
            if len(self.columns) <= MAX_COLUMNS:
                self.columns.update(entry.columns)
            if entry.fates is not fates:
                self.fates |= (fates := entry.fates) or {}
            yield len(self.paths) - 1, *entry.as_row()


def _with_channels(entries: Spool, seen: _Seen) -> Spool:
    def given(row: Row) -> bool:
        return row[3] is not None and row[-1] is not None

    from_zero, how = numbering((row[3][0], row[-1]) for row in filter(given, entries))
    seen.fates |= {name: how for name, fate in seen.fates.items() if fate == CHANNEL}
    seen.needs_file_ids = True
    return Spool(
        (*row[:3], (*row[3][:3], from_zero(row[3][0], row[-1])), *row[4:]) if given(row) else row
        for row in entries
    )


def _keyed(entries: Spool, seen: _Seen) -> Iterator[Row]:
    """Rows of (id, content, order, place, file id, language, set, columns, id is made, fault).

    The content is (audio, text, speaker, question), and the place (manifest's number, position).
    """
    file_ids: Iterator[str] = repeat("")
    if seen.needs_file_ids:
        locations = Spool((row[3][0],) for row in entries if row[3])
        file_ids = ids_for_files(map(key_of, locations)).get_many(map(key_of, locations))
    has_questions = seen.has_questions
    for order, row in enumerate(entries):
        number, position, name, audio, text, speaker, language, mark, fault, columns, _ = row
        file_id = next(file_ids) if audio else ""
        key = as_id(name) or _made_id((number, position), audio, file_id)
        content = audio, text, speaker, question_in(columns) if has_questions else ()
        rest = file_id, language, mark, columns, not name.strip(), fault
        yield key, content, order, (number, position), *rest


def _by_question(rows: Spool) -> Iterator[Row]:
    """Several questions about one clip are several utterances, though its name gives one id."""
    for key, group in groupby(rows, key_of):
        own = list(group)
        differ = len({row[1][3] for row in own}) > 1
        for row in own:
            yield (f"{key}-{digest(row[1][3])[:8]}", *row[1:]) if differ and row[-2] else row


def _is_utterance(row: Row) -> bool:
    """With neither audio nor text it is something else, such as a row of totals."""
    return bool(row[1][1] or not row[-1])


def _tables_of(kept: Spool, seen: _Seen) -> Corpus:
    """From rows as `_keyed` makes them."""
    corpus = Corpus()
    audio = Spool((row[0], row[1][0], row[4]) for row in kept if row[1][0])
    if not all(_is_whole(source) for _, source, _ in audio):
        corpus.tables["segments"] = DiskTable(
            (key, format_segment(file_id, source)) for key, source, file_id in audio
        )
        recordings = groupby((file_id, source[0]) for _, source, file_id in audio)
        corpus.tables["wav.scp"] = DiskTable(recording for recording, _ in recordings)
    elif audio or seen.has_faults:
        corpus.tables["wav.scp"] = DiskTable((key, source[0]) for key, source, _ in audio)
    texts = DiskTable(
        (key, " ".join(text.replace("\0", " ").split()))
        for key, (_, text, _, _), *_ in kept
        if text is not None
    )
    if texts:
        corpus.tables["text"] = texts
    if seen.paths:
        corpus.tables["utt2spk"] = DiskTable((row[0], as_id(row[1][2]) or row[0]) for row in kept)
    if any(row[5] for row in kept):
        corpus.tables["utt2lang"] = DiskTable((row[0], as_id(row[5])) for row in kept)
    corpus.fates = seen.fates
    if names := list(seen.columns):
        tables, fates = tables_of(Spool((row[0], row[7]) for row in kept), names[:MAX_COLUMNS])
        corpus.tables |= tables
        beyond = f"not kept, nor any later one: the limit is {MAX_COLUMNS} columns"
        corpus.fates |= fates | dict.fromkeys(names[MAX_COLUMNS : MAX_COLUMNS + 1], beyond)
    return corpus
