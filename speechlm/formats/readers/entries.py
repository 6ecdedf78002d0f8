"""From the rows of manifests to Kaldi tables: ids, duplicates and segments."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import compress, groupby, pairwise
from os.path import basename

from speechlm.errors import UserError
from speechlm.formats.audio import AudioSource
from speechlm.formats.audio.locations import is_command, is_mixture, split_archive
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import MARKS_TABLE, format_segment
from speechlm.formats.datadir.tables import Rejection, conflict_reason, unique_rows
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.readers.columns import column_tables, question_in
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
    columns: dict[str, str] = field(default_factory=dict)
    """Its other cells, by name."""

    @property
    def place(self) -> str:
        return f"{self.manifest}:{self.position}"


def corpus_of(entries: Iterable[Entry]) -> Corpus:
    """Shards count as one file, so that ids made from file names differ across all of them."""
    used: set[str] = set()  # The fields that have a value anywhere.

    def checked() -> Iterator[Row]:
        for entry in entries:
            if entry.audio and (fault := _location_fault(entry.audio.location)):
                entry.audio, entry.fault = None, fault
            used.update(compress(vars(entry), vars(entry).values()))
            yield entry.audio.location if entry.audio else "", entry

    spool = Spool(checked())
    file_ids = cache(lambda: _ids_for_files(DiskSet.of(filter(None, map(key_of, spool)))))
    rows = ordered(_with_ids(spool, file_ids))
    if "columns" in used:
        rows = ordered(_one_id_a_question(rows))
    table, conflicts = unique_rows(rows, lambda row: row[-1].place)
    rejected = _listed(conflicts, len(table))

    def kept() -> Iterator[Row]:
        for key, (audio, text, speaker, _), _, entry in table.rows:
            if entry.fault:
                reason = f"{entry.fault} [{basename(entry.place)}]"
                rejected.append(Rejection(key, basename(entry.manifest), reason))
            # With neither audio nor text, a row is something else, such as a line of totals.
            if text or not entry.fault:
                yield key, audio, text, as_id(speaker) or key, entry.language, entry.columns

    cells = Spool(kept())

    def column(at: int) -> Iterator[Row]:
        return ((row[0], row[at]) for row in cells if row[at] is not None)

    tables = _audio_tables(Spool(column(1)), file_ids) if used & {"audio", "fault"} else {}
    if texts := DiskTable((key, " ".join(t.replace("\0", " ").split())) for key, t in column(2)):
        tables["text"] = texts
    if used:
        tables["utt2spk"] = DiskTable(column(3))
    if "language" in used:
        tables["utt2lang"] = DiskTable((key, as_id(language)) for key, language in column(4))
    if "columns" in used:
        tables |= column_tables(Spool(column(5)))
    if "set" in used:  # Of every row: a repeat or a conflict may be marked too.
        tables[MARKS_TABLE] = DiskTable(
            (key, "+".join(sorted({as_id(entry.set) for *_, entry in own if entry.set})))
            for key, own in groupby(rows, key_of)
        )
    return Corpus(tables, rejected)


def _with_ids(entries: Spool, file_ids: Callable[[], DiskTable]) -> Iterator[Row]:
    """Rows of (id, (audio, text, speaker, question), number, entry), for `unique_rows`."""
    parts: dict[str, int] = {}
    for number, (_, entry) in enumerate(entries):
        part = parts.setdefault(entry.manifest, len(parts))
        key = as_id(entry.id) or (entry.audio and _id_of(entry.audio, file_ids()))
        key = key or f"part{part}-line{entry.position}".removeprefix("part0-")
        audio = entry.audio and tuple(entry.audio)  # A plain tuple is stored many times faster.
        yield key, (audio, entry.text, entry.speaker, question_in(entry.columns)), number, entry


def _id_of(audio: AudioSource, file_ids: DiskTable) -> str:
    location, start, end, channel = audio
    key = file_ids[location] + ("" if channel is None else f"-ch{channel}")
    if (start, end) == (0.0, None):
        return key
    return f"{key}-{start * 1000:08.0f}-" + ("end" if end is None else f"{end * 1000:08.0f}")


def _one_id_a_question(rows: Spool) -> Iterator[Row]:
    """Several questions about one clip are several utterances, though its name gives one id."""
    for key, group in groupby(rows, key_of):
        own = list(group)
        differ = len({content[-1] for _, content, _, _ in own}) > 1
        for _, content, number, entry in own:
            suffix = f"-{digest(content[-1])[:8]}" if differ and not entry.id else ""
            yield key + suffix, content, number, entry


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


def _audio_tables(audio: Spool, file_ids: Callable[[], DiskTable]) -> dict[str, Mapping[str, str]]:
    if all(source[1:] == (0.0, None, None) for _, source in audio):
        return {"wav.scp": DiskTable((key, source[0]) for key, source in audio)}
    ids, locations = file_ids(), DiskSet.of(source[0] for _, source in audio)
    segments = DiskTable((key, format_segment(ids[source[0]], source)) for key, source in audio)
    return {"segments": segments, "wav.scp": DiskTable((ids[at], at) for at in locations)}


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
