"""From a manifest's entries to Kaldi tables: ids, duplicates and segments."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, islice, repeat
from pathlib import Path

from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import format_segment
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.duplicates import without_duplicates
from speechlm.formats.locations import AudioSource, is_command, is_mixture, split_archive
from speechlm.formats.spool import Row, Spool, key_of, ordered
from speechlm.formats.tables import Rejection, conflict_reason, warn_of_repeats
from speechlm.storage import digest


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

    def as_row(self) -> Row:
        audio = self.audio and tuple(self.audio)
        labels = self.speaker, self.language, self.set
        return self.position, self.id, audio, self.text, *labels, self.fault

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


def _made_id(position: int, audio: Row | None, file_id: str) -> str:
    if audio is None:
        return f"line{position}"
    if _is_whole(audio):
        return file_id
    _, start, end, _ = audio
    return f"{file_id}-{start * 1000:08.0f}-{'end' if end is None else f'{end * 1000:08.0f}'}"


def _location_fault(location: str) -> str:
    # Written to wav.scp, a command would be run.
    if is_command(location):
        return f"commands are run only from wav.scp, not from a manifest ({location})"
    if re.search(r"[\0\r\n\ud800-\udfff]", location) or location != location.strip():
        return f"wav.scp cannot hold the audio file's name ({location!r}; rename the file)"
    return ""


def corpus_of(entries: Iterable[Entry], manifest: Path) -> Corpus:
    seen = _Seen()
    table, found = without_duplicates(_keyed(Spool(map(seen.note, entries)), seen.needs_file_ids))
    if found.first_repeat:
        key, _, _, position, *_ = found.first_repeat
        warn_of_repeats(key, f"{manifest}:{position}", found.repeats)
    reasons = {}
    for (key, _, _, first, *_), _, (_, _, _, last, *_) in found.conflicts:
        reasons[key] = conflict_reason(key, f"{manifest}:{first}", last)
    kept = table.rows
    if seen.has_faults:
        faulty = sorted((order, key, at, fault) for key, _, order, at, *_, fault in kept if fault)
        reasons |= {key: f"{fault} [{manifest.name}:{at}]" for _, key, at, fault in faulty}
        kept = Spool(filter(_is_utterance, kept))
    corpus = _tables_of(kept, seen.has_faults)
    corpus.rejected = [Rejection(key, manifest.name, reason) for key, reason in reasons.items()]
    return corpus


@dataclass
class _Seen:
    """What holds for the entries as a whole."""

    has_faults: bool = False
    needs_file_ids: bool = False

    def note(self, entry: Entry) -> Row:
        if entry.audio and (fault := _location_fault(entry.audio.location)):
            entry.audio, entry.fault = None, fault
        self.has_faults |= bool(entry.fault)
        if entry.audio and not (entry.id.strip() and _is_whole(entry.audio)):
            self.needs_file_ids = True
        return entry.as_row()


def _keyed(entries: Spool, needs_file_ids: bool) -> Iterator[Row]:
    """Rows of (id, (audio, text, speaker), order, position, file id, language, set, fault)."""
    file_ids: Iterator[str] = repeat("")
    if needs_file_ids:
        locations = Spool((audio[0],) for _, _, audio, *_ in entries if audio)
        file_ids = ids_for_files(map(key_of, locations)).get_many(map(key_of, locations))
    for order, (position, name, audio, text, speaker, *rest) in enumerate(entries):
        file_id = next(file_ids) if audio else ""
        key = as_id(name) or _made_id(position, audio, file_id)
        yield key, (audio, text, speaker), order, position, file_id, *rest


def _is_utterance(row: Row) -> bool:
    """With neither audio nor text it is something else, such as a row of totals."""
    _, (_, text, _), *_, fault = row
    return bool(text or not fault)


def _tables_of(kept: Spool, has_faults: bool) -> Corpus:
    """From rows as `_keyed` makes them."""
    corpus = Corpus()
    audio = Spool((key, source, file) for key, (source, _, _), _, _, file, *_ in kept if source)
    if not all(_is_whole(source) for _, source, _ in audio):
        corpus.tables["segments"] = DiskTable(
            (key, format_segment(file_id, source)) for key, source, file_id in audio
        )
        recordings = groupby((file_id, source[0]) for _, source, file_id in audio)
        corpus.tables["wav.scp"] = DiskTable(recording for recording, _ in recordings)
    elif audio or has_faults:
        corpus.tables["wav.scp"] = DiskTable((key, source[0]) for key, source, _ in audio)
    texts = DiskTable(
        (key, " ".join(text.replace("\0", " ").split()))
        for key, (_, text, _), *_ in kept
        if text is not None
    )
    if texts:
        corpus.tables["text"] = texts
    speakers = ((key, as_id(speaker) or key) for key, (_, _, speaker), *_ in kept)
    corpus.tables["utt2spk"] = DiskTable(speakers)
    if kept and all(language for *_, language, _, _ in kept):
        corpus.tables["utt2lang"] = DiskTable((key, as_id(name)) for key, *_, name, _, _ in kept)
    corpus.sets = DiskTable((key, name) for key, *_, name, _ in kept if name)
    return corpus
