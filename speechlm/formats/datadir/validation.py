"""Checking a data directory: what is usable, what is not and why, and hashes of the content."""

import hashlib
import heapq
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.audio.commands import check_commands
from speechlm.formats.audio.locations import EMBEDDED
from speechlm.formats.audio.resolver import Resolver
from speechlm.formats.datadir import (
    AUDIO_TURNS,
    DIALOGUE_FILE,
    TEXT_TURNS,
    TURNS_TABLE,
    format_segment,
    has_segments,
    is_optional_audio,
    may_be_blank,
    modality_of,
    parse_segment,
    recording_of,
    table_names,
)
from speechlm.formats.datadir.clips import Reject, measure_clips
from speechlm.formats.datadir.dialogues import empty_turn, is_written, scan_dialogues
from speechlm.formats.datadir.overlap import CLIPS_SUFFIX
from speechlm.formats.datadir.plain_text import require_ids, require_plain_text
from speechlm.formats.datadir.tables import (
    CONFLICT,
    REJECTED_FILE,
    Rejection,
    commonest_reason,
    escaped,
    read_rejections,
    scan_table,
    write_rejections,
    write_rows,
)
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.spool import PAGE_ROWS, Row, Spool, batched, key_of, ordered, spilling_near


@dataclass(frozen=True)
class Report:
    utterances: int
    """How many are usable in every table."""
    seconds: float
    """The duration of those."""
    rejected: list[Rejection]
    """One entry for each other id, sorted."""
    digests: dict[str, str]
    """For each cleaned table, a hash of its content: of the samples, not the paths, for audio."""


class NothingUsableError(UserError):
    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report


def validate_dir(
    directory: Path,
    output: Path | None = None,
    *,
    held_out: bool = False,
    jobs: int = 1,
    root: Path | None = None,
) -> Report:
    """Check every table, and write the entries that are usable in it to the folder `output`.

    `output` also gets `ids` (all of the set), `utt2dur`, `rejected.tsv` and a `.clips` file for
    each audio table. A `held_out` set keeps empty transcripts, and stops at a missing or
    ambiguous one, because its score would otherwise be that of another set. Relative paths start
    at `root`, or else at the working directory.
    """
    names = table_names(directory)
    if not names:
        raise UserError(
            f"{directory} is not a Kaldi data directory: it has no wav.scp, text or "
            f"{DIALOGUE_FILE}. `speechlm prepare` makes one from other formats."
        )
    if DIALOGUE_FILE in names and (taken := {AUDIO_TURNS, TEXT_TURNS} & set(names)):
        raise UserError(f"{directory / min(taken)}: {DIALOGUE_FILE} needs that name. Rename it.")
    for name in names:
        if modality_of(name) == "audio":
            check_commands(directory / name)
    check = _Check(directory, output, held_out, jobs, root)
    readers = {"audio": check.audio, "dialogue": check.dialogues}
    with spilling_near(output):
        for name in names:
            readers.get(modality_of(name), check.words)(name)
        report = check.finish()
    if report.utterances:
        return report
    if not report.rejected:
        raise NothingUsableError(f"{directory} is empty: its tables hold no utterance.", report)
    raise NothingUsableError(
        f"{directory} has no usable utterance. {commonest_reason(report.rejected)}", report
    )


class _Check:
    """Holds only what is rejected. All else passes through spools, in the order of the ids."""

    def __init__(
        self, directory: Path, output: Path | None, held_out: bool, jobs: int, root: Path | None
    ) -> None:
        self._directory, self._output, self._root = directory, output, root
        self._held_out, self._jobs = held_out, jobs
        self._ids: dict[str, DiskSet] = {}
        self._rejected: dict[str, Rejection] = {}
        self._digests: dict[str, str] = {}
        self._unspoken = DiskSet.of(())
        """Dialogues without a clip, which wav.scp and text need not have."""
        self._seconds: list[Iterable[Row]] = []
        """For each table with audio, rows of (id, seconds, whether it is one turn)."""

    def words(self, name: str) -> None:
        self._keep(name, self._tidy_words(name))

    def _tidy_words(self, name: str) -> Iterator[tuple[str, str]]:
        is_text = modality_of(name) == "text"
        table = self._scan(name, name)
        if name == "text":
            require_plain_text(self._directory / name, table)
        for key, value, line in table.rows:
            if value or (is_text and self._held_out):
                yield key, " ".join(value.split())
            elif not may_be_blank(name):
                cause = "the transcript is empty" if is_text else "the label is empty"
                self._reject(key, name, f"{cause} [{name}:{line}]")

    def audio(self, name: str) -> None:
        segmented = has_segments(self._directory, name)
        index_name = "segments" if segmented else name
        index = self._scan(index_name, name)
        resolver_of = partial(Resolver.for_index, self._directory, self._root)

        def reject(key: str, line: int, reason: str) -> None:
            self._reject(key, index_name, f"{reason} [{index_name}:{line}]")

        if segmented:
            values, conflicts = scan_table(self._directory / name)
            resolve = resolver_of(values.values()).resolve
            locations = DiskTable((key, resolve(value)) for key, value in values.items())
            cuts = _segments(self._directory / index_name, index, locations, conflicts, reject)
            usable = self._measure(name, cuts, reject)
            segments = Spool(
                (key, format_segment(recording_of(index[key]), source))
                for key, source, _, _ in usable
            )
            self._write("segments", segments)
            used = DiskSet.of(recording_of(segment) for _, segment in segments)
            self._write(name, ((key, locations[key]) for key in used))
        else:
            is_optional = is_optional_audio(name, index)
            rows = (row for row in index.rows if row[1] or not is_optional)
            resolve = resolver_of(filter(None, index.values())).resolve
            clips = ((key, line, AudioSource(resolve(value))) for key, value, line in rows)
            usable = self._measure(name, clips, reject)
            self._write(name, _locations(usable))
        self._seconds.append((key, seconds, False) for key, _, _, seconds in usable)

    def dialogues(self, name: str) -> None:
        dialogues, faults = scan_dialogues(self._directory / name, self._root)
        self._ids[name] = dialogues.keys().union(faults)

        def turns(wanted: str) -> Iterator[tuple[str, int, str]]:
            for key, parts in dialogues.items():
                for number, (_, modality, content) in enumerate(parts):
                    if modality == wanted:
                        yield key, number, content

        def reject(turn_id: str, line: int, reason: str) -> None:
            reason = re.sub(rf"{EMBEDDED}[\w+/=]*", "given in base64", reason)
            faults[turn_id.rpartition("#")[0]] = f"{reason} [{name}:{line}]"

        for key, parts, line in () if self._held_out else dialogues.rows:
            if (number := empty_turn(parts)) is not None:
                faults[key] = f"a message is empty (turn {number}) [{name}:{line}]"
        for key, parts, line in dialogues.rows:
            if all(role != "assistant" for role, _, _ in parts):
                self._reject(key, name, f"the conversation has no answer [{name}:{line}]")
        self._unspoken = DiskSet.of(key for key, parts in dialogues.items() if is_written(parts))
        clips = ordered(
            (f"{key}#{number}", line, AudioSource(content))
            for key, parts, line in dialogues.rows
            for number, (_, modality, content) in enumerate(parts)
            if modality == "audio"
        )
        usable = self._measure(AUDIO_TURNS, clips, reject)
        for key, reason in faults.items():
            self._reject(key, name, reason)
        seconds = DiskTable((turn_id, seconds) for turn_id, _, _, seconds in usable)
        heard = ((key, f"{key}#{number}") for key, number, _ in turns("audio"))
        self._seconds.append(
            (key, seconds[turn_id], True) for key, turn_id in heard if turn_id in seconds
        )
        # A test dialogue with unreadable audio keeps its turns: its reference is still scored.
        turn_lists = (
            (key, " ".join(f"{role}:{modality}" for role, modality, _ in parts))
            for key, parts in dialogues.items()
            if self._held_out or key not in faults
        )
        self._keep(TURNS_TABLE, turn_lists)
        texts = (
            (f"{key}#{n}", escaped(text))
            for key, n, text in turns("text")
            if text or self._held_out or key not in faults
        )
        self._keep(TEXT_TURNS, ordered(texts))
        self._write(AUDIO_TURNS, _locations(usable))

    def finish(self) -> Report:
        # Labels describe utterances; an id that only they know is not one.
        content = [name for name in self._ids if modality_of(name) != "label"] or list(self._ids)
        self._add_earlier_rejections(content)
        ids, *others = self._ids.values()
        if any(own != ids for own in others):
            ids = self._join_ids(content)
        rejected = sorted(self._rejected.values())
        durations = Spool(_durations(self._seconds))
        self._write("ids", ((key, "") for key in ids))
        self._write("utt2dur", ((key, f"{seconds:.6f}") for key, seconds in durations))
        if self._output is not None:
            write_rejections(self._output / REJECTED_FILE, rejected)
        total = math.fsum(seconds for key, seconds in durations if key not in self._rejected)
        usable = len(ids) - sum(row.id in ids for row in rejected)
        return Report(usable, round(total, 6), rejected, self._digests)

    def _add_earlier_rejections(self, content: list[str]) -> None:
        """What `prepare` left out of the tables, unless the user has put it back since."""
        if (self._directory / REJECTED_FILE).is_file():
            earlier = read_rejections(self._directory / REJECTED_FILE)
            complete = {
                key
                for key in sorted(row.id for row in earlier)
                if all(key in self._ids[name] for name in content)
            }
            for key, name, reason in earlier:
                if key not in complete:
                    self._reject(key, name, reason)

    def _join_ids(self, content: list[str]) -> DiskSet:
        """The ids of the `content` tables together. Lists each id that some table lacks."""
        ids = first = self._ids[content[0]]
        for name in content[1:]:
            if first and (own := self._ids[name]) and ids.isdisjoint(own):
                raise UserError(
                    f"{self._directory}: {content[0]} and {name} share no id: one has "
                    f"{min(first)[:80]!r}, the other {min(own)[:80]!r}. "
                    "Each line must start with the utterance id and a space."
                )
            ids = ids.union(self._ids[name])
        for name, own in self._ids.items():
            if own == ids:
                continue
            index_name = "segments" if has_segments(self._directory, name) else name
            missing = ids.difference(own)
            if name in ("wav.scp", "text") and "wav.scp" in self._ids:
                missing = missing.difference(self._unspoken.difference(self._ids["wav.scp"]))
            if missing and self._held_out and modality_of(name) == "text":
                raise UserError(
                    f"{self._directory / name} has no reference for {min(missing)!r} "
                    f"({len(missing)} missing in all). A test set is scored whole: add the "
                    "missing lines, or remove those utterances from every file."
                )
            for key in missing:
                self._reject(key, index_name, f"the id is missing from {index_name}")
            for key in own.difference(ids) if name not in content else ():
                if key not in self._rejected:
                    self._reject(key, content[0], f"the id is missing from {content[0]}")
        return ids

    def _scan(self, file_name: str, name: str) -> DiskTable:
        values, conflicts = scan_table(self._directory / file_name)
        if modality_of(name) == "text":
            require_ids(self._directory / file_name, values, conflicts)
        for key, reason in conflicts.items():
            self._reject(key, file_name, reason)
        self._ids[name] = values.keys().union(conflicts)
        return values

    def _measure(self, name: str, clips: Iterable[Row], reject: Reject) -> Spool:
        label = f"checking {self._directory.name}/{name}"
        usable = Spool(measure_clips(clips, reject, label, self._jobs, self._root))
        self._keep(name, ((key, content) for key, _, content, _ in usable), CLIPS_SUFFIX)
        return usable

    def _reject(self, key: str, name: str, reason: str) -> None:
        if self._held_out and reason.startswith(CONFLICT):
            raise UserError(f"{reason}. Rename or delete one of the two lines.")
        if earlier := self._rejected.get(key):
            name, reason = earlier.file, f"{earlier.reason}; {reason}"
        self._rejected[key] = Rejection(key, name, reason)

    def _keep(self, name: str, rows: Iterable[Row], suffix: str = "") -> None:
        """Write a table, and note its digest."""
        content = hashlib.sha256()

        def hashed() -> Iterator[Row]:
            for batch in batched(rows, PAGE_ROWS):
                content.update("".join([f"{key} {value}\n" for key, value in batch]).encode())
                yield from batch

        self._write(name + suffix, hashed())
        self._digests[name] = content.hexdigest()[:16]

    def _write(self, name: str, rows: Iterable[Row]) -> None:
        if self._output is None:
            deque(rows, maxlen=0)  # Reading them makes the checks.
        else:
            write_rows(self._output / name, rows)


def _segments(
    path: Path, index: DiskTable, locations: DiskTable, conflicts: dict[str, str], reject: Reject
) -> Iterator[Row]:
    backwards, example = 0, ""
    for key, value, line in index.rows:
        try:
            source = parse_segment(value, locations)
        except AudioError as error:
            reject(key, line, conflicts.get(recording_of(value)) or str(error))
            continue
        if source.end is not None and source.end < source.start:
            backwards, example = backwards + 1, example or f"line {line}: {value[:80]!r}"
        yield key, line, source
    # Durations pass for ends at the start of each recording, and would cut those clips short.
    if backwards >= max(3, len(index) / 4):
        raise UserError(
            f"{path}: {backwards} of {len(index)} segments end before they start, as in {example}. "
            "If the second time is a duration, the others are wrong too. Give each its start and "
            "its end; in a manifest, call a column of durations `duration`."
        )


def _locations(usable: Spool) -> Iterator[Row]:
    return ((key, source[0]) for key, source, _, _ in usable)


def _durations(tables: list[Iterable[Row]]) -> Iterator[tuple[str, float]]:
    """Each id with the seconds of its first audio table; or of all its turns, if that is more."""
    for key, rows in groupby(heapq.merge(*tables, key=key_of), key_of):
        own = list(rows)
        yield key, max(own[0][1], sum(seconds for _, seconds, is_turn in own if is_turn))
