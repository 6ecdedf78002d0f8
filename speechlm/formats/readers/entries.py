"""From the rows of manifests to Kaldi tables: ids, duplicates and segments."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import compress, filterfalse, groupby, pairwise
from os.path import basename
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio import AudioSource
from speechlm.formats.audio.locations import (
    UNWRITABLE,
    is_command,
    is_mixture,
    location_of,
    split_archive,
)
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import DIALOGUE_FILE, MARKS_TABLE, format_segment
from speechlm.formats.datadir.messages import (
    Turn,
    content_fields,
    names_clip,
    parse_row,
    why_skipped,
)
from speechlm.formats.datadir.tables import Rejection, conflict_reason, unique_rows
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.readers.columns import column_tables
from speechlm.formats.readers.diarization import per_recording
from speechlm.formats.readers.field_names import chosen_field
from speechlm.formats.readers.model_tags import without_tags
from speechlm.formats.readers.repeats import told_apart
from speechlm.formats.spool import Row, Spool, key_of, ordered
from speechlm.storage import digest

# What programs write for a missing value. Not NA or Nan, which may be someone's initials or name.
NO_VALUE = {"N/A", "n/a", "#N/A", "<NA>", "None", "null", "NULL", "nan", "NaN", "\\N"}
_UNTRANSCRIBED = "ignore_time_segment_in_scoring"  # NIST's mark, as in TED-LIUM.
# A cell that begins with - or = is taken for a formula.
_SPREADSHEET_ERRORS = {"#NAME?", "#VALUE!", "#REF!", "#N/A", "#ERROR!", "#DIV/0!", "#NUM!"}
_BYTES = re.compile(r"""b('[ -&(-~]*'|"[ !#-~]*")""")
_FURTHER_CLIP = re.compile(r"(?i)(audio|wav|clip)(_?(path|file\w*?))?[_ ]?[1-9b](_path)?")

FileIds = Callable[[], DiskTable]
"""Gives an id for each audio file. They are made only if they are needed."""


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
    """Why there is no audio, or no further clip. The text stays, so a test set does not shrink."""
    columns: dict[str, str] = field(default_factory=dict)
    """Its other cells, by name."""
    nested: dict[str, Any] | None = None
    """Of a question, the cells that were lists or objects before they became text."""

    @property
    def lacks_audio(self) -> bool:
        return bool(self.fault and not self.audio)

    @property
    def asks(self) -> bool:
        """Whether it holds a question and its answer, and so is a conversation too."""
        return "question" in content_fields(self.columns)

    @property
    def place(self) -> str:
        return f"{self.manifest}:{self.position}"


def corpus_of(entries: Iterable[Entry]) -> Corpus:
    """Shards count as one file, so that ids made from file names differ across all of them."""
    used: set[str] = set()  # The fields that have a value anywhere.
    parts: dict[str, int] = {}

    def checked() -> Iterator[Row]:
        for number, entry in enumerate(entries):
            if entry.audio and (fault := location_fault(entry.audio.location)):
                entry.audio, entry.fault = None, fault
            if fault := _untag(entry) or _marked_fault(entry):
                entry.audio, entry.text, entry.fault = None, None, fault
            used.update(compress(vars(entry), vars(entry).values()))
            part = parts.setdefault(entry.manifest, len(parts))
            if not (entry.id.strip() or entry.audio):
                entry.id = f"part{part}-line{entry.position}".removeprefix("part0-")
            yield entry.audio.location if entry.audio else "", number, entry

    spool = Spool(checked())
    file_ids = cache(lambda: _ids_for_files(DiskSet.of(filter(None, map(key_of, spool)))))
    # In the order of their files, ids are made quickest.
    rows = ordered(_with_ids(spool if "id" in used else ordered(spool), file_ids))
    if not (rows.strictly_in_order or used.isdisjoint({"columns", "language"})):
        rows = ordered(told_apart(rows))
    table, conflicts = unique_rows(rows, lambda row: row[-1].place)
    rejected = _listed(conflicts, len(table))
    for key, *_, entry in table.rows if "fault" in used else ():
        if entry.fault:
            reason = f"{entry.fault} [{basename(entry.place)}]"
            rejected.append(Rejection(key, basename(entry.manifest), reason))
    tables = _tables(table.rows, used, file_ids)
    if "columns" in used and (dialogues := DiskTable(_dialogues(table.rows, rejected))):
        tables[DIALOGUE_FILE] = dialogues
    if "set" in used:  # Of every row: a repeat or a conflict may be marked too.
        tables[MARKS_TABLE] = joined_marks((key, entry.set) for key, *_, entry in rows)
    return Corpus(tables, rejected)


def joined_marks(rows: Iterable[Row]) -> DiskTable:
    """From sorted rows of (id, mark or ""), each id's marks, as in `test+train`."""
    return DiskTable(
        (key, "+".join(sorted({as_id(mark) for _, mark in own if mark})))
        for key, own in groupby(rows, key_of)
    )


def _untag(entry: Entry) -> str:
    """Returns why its text is no transcript, if it is none."""
    if not entry.text:
        return ""
    entry.text, language, fault = without_tags(entry.text)
    entry.language = entry.language or language
    return fault


def _marked_fault(entry: Entry) -> str:
    if entry.text and entry.text.lower() == _UNTRANSCRIBED:
        return f"the corpus marks it as not transcribed ({_UNTRANSCRIBED})"
    if entry.text in _SPREADSHEET_ERRORS:
        return f"a spreadsheet saved an error as its transcript ({entry.text}; type it as text)"
    if entry.text and _BYTES.fullmatch(entry.text):
        return f"its transcript is printed as Python's bytes ({entry.text:.40}; decode it first)"
    return why_skipped(entry.columns) if entry.columns else ""


def _dialogues(rows: Spool, rejected: list[Rejection]) -> Iterator[tuple[str, list[Turn]]]:
    for key, *_, entry in rows:
        if entry.asks and not entry.lacks_audio:
            clips = _clips_asked_about(entry)
            try:
                yield key, parse_row(entry.columns | (entry.nested or {}) | {"audios": clips})
            except UserError as error:
                reason = f"{error} [{basename(entry.place)}]"
                rejected.append(Rejection(key, basename(entry.manifest), reason))


def _clips_asked_about(entry: Entry) -> list[str]:
    """A question such as "Is it the same speaker?" is about `audio` and `audio2`."""
    if not entry.audio:
        return []
    names = filterfalse(chosen_field, filter(_FURTHER_CLIP.fullmatch, sorted(entry.columns)))
    return [location_of(entry.audio), *filter(names_clip, map(entry.columns.__getitem__, names))]


def _with_ids(entries: Spool, file_ids: FileIds) -> Iterator[Row]:
    """Rows of (id, (audio, text, speaker), number, entry), for `unique_rows`."""
    for _, number, entry in entries:
        key = as_id(entry.id) or _id_of(entry.audio, file_ids())
        audio = entry.audio and tuple(entry.audio)  # A plain tuple is stored many times faster.
        yield key, (audio, entry.text, entry.speaker), number, entry


def _id_of(audio: AudioSource, file_ids: DiskTable) -> str:
    location, start, end, channel = audio
    key = file_ids[location] + ("" if channel is None else f"-ch{channel}")
    if (start, end) == (0.0, None):
        return key
    return f"{key}-{start * 1000:08.0f}-" + ("end" if end is None else f"{end * 1000:08.0f}")


def _listed(conflicts: list[tuple[Row, Row]], kept: int) -> list[Rejection]:
    rejected, across_files = [], []
    for (key, *_, first), (*_, other) in conflicts:
        if first.manifest == other.manifest:
            reason = conflict_reason(key, first.place, other.position)
        else:
            across_files.append(reason := conflict_reason(key, first.place, other.place))
        rejected.append(Rejection(key, basename(first.manifest), reason))
    if len(across_files) > 1 + kept / 10:
        raise UserError(
            f"{across_files[0]}, and so are {len(across_files) - 1} more. If each manifest counts "
            "its rows anew, make the ids distinct or remove that column."
        )
    return rejected


def _tables(rows: Spool, used: set[str], file_ids: FileIds) -> dict[str, Mapping[str, str]]:
    def kept() -> Iterator[tuple[str, Entry]]:
        # With neither audio nor text, a row is something else, such as a line of totals.
        return ((key, entry) for key, _, _, entry in rows if entry.text or not entry.lacks_audio)

    tables: dict[str, Mapping[str, str]] = {}
    audio = Spool((key, source) for key, (source, *_), _, _ in rows if source)
    if any(source[1:] != (0.0, None, None) for _, source in audio):
        ids, locations = file_ids(), DiskSet.of(source[0] for _, source in audio)
        tables["segments"] = DiskTable((key, format_segment(ids[at[0]], at)) for key, at in audio)
        tables["wav.scp"] = DiskTable((ids[location], location) for location in locations)
    elif audio or "fault" in used:
        tables["wav.scp"] = DiskTable((key, source[0]) for key, source in audio)
    texts = ((key, entry.text) for key, entry in kept() if entry.text is not None)
    if table := DiskTable((key, " ".join(text.replace("\0", " ").split())) for key, text in texts):
        tables["text"] = table
    if used:
        tables["utt2spk"] = DiskTable((key, as_id(entry.speaker) or key) for key, entry in kept())
    if "speaker" in used and "segments" in tables:
        tables["utt2spk"] = per_recording(tables["utt2spk"], tables["segments"])
    if "language" in used:
        tables["utt2lang"] = DiskTable((key, as_id(entry.language)) for key, entry in kept())
    if "columns" in used:
        tables |= column_tables(Spool((key, entry.columns) for key, entry in kept()))
    return tables


def location_fault(location: str) -> str:
    # Written to wav.scp, a command would be run.
    if is_command(location):
        return f"commands are run only from wav.scp, not from a manifest ({location})"
    if UNWRITABLE.search(location) or "\0" in location or location != location.strip():
        return f"wav.scp cannot hold the audio file's name ({location!r}; rename the file)"
    return ""


def as_speaker(cell: str) -> str:
    return "" if cell in NO_VALUE else cell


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
