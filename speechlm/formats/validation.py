"""Checking a data directory: what is usable, what is not and why, and hashes of the content."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.audio import AudioInfo, frame_range, inspect_audio
from speechlm.formats.datadir import (
    DIALOGUE_FILE,
    format_segment,
    has_segments,
    modality_of,
    parse_segment,
    table_names,
)
from speechlm.formats.dialogues import read_dialogues
from speechlm.formats.locations import AudioError, AudioSource, Resolver
from speechlm.formats.overlap import CLIPS_SUFFIX
from speechlm.formats.tables import (
    CONFLICT,
    REJECTED_FILE,
    Rejection,
    ScannedTable,
    commonest_reason,
    read_rejections,
    scan_table,
    sorted_rows,
    write_rejections,
    write_rows,
    write_table,
)
from speechlm.progress import Progress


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
    directory: Path, output: Path | None = None, *, held_out: bool = False, jobs: int = 1
) -> Report:
    """Check every table, and write the entries that are usable in it to the folder `output`.

    `output` also gets `ids` (all of the set), `utt2dur`, `rejected.tsv` and a `.clips` file for
    each audio table. A `held_out` set keeps empty transcripts, and stops at a missing or
    ambiguous one, because its score would otherwise be that of another set.
    """
    names = table_names(directory)
    if not names:
        raise UserError(
            f"{directory} is not a Kaldi data directory: it has no wav.scp, text or "
            f"{DIALOGUE_FILE}. `speechlm prepare` makes one from other formats."
        )
    if DIALOGUE_FILE in names and (taken := {"dialogue.scp", "dialogue_text"} & set(names)):
        raise UserError(f"{directory / min(taken)}: {DIALOGUE_FILE} needs that name. Rename it.")
    check = _Check(directory, output, held_out, jobs)
    readers = {"audio": check.audio, "dialogue": check.dialogues}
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


def _inspect(location: str) -> AudioInfo | str:
    try:
        return inspect_audio(location)
    except AudioError as error:
        return str(error)


class _Check:
    """Takes one table at a time, and keeps only its ids, so that large sets fit in memory."""

    def __init__(self, directory: Path, output: Path | None, held_out: bool, jobs: int) -> None:
        self._directory, self._output = directory, output
        self._held_out, self._jobs = held_out, jobs
        self._ids: dict[str, list[str]] = {}
        self._rejected: dict[str, Rejection] = {}
        self._digests: dict[str, str] = {}
        self._seconds: dict[str, float] = {}

    def words(self, name: str) -> None:
        table = self._scan(name, name)
        is_text = modality_of(name) == "text"
        empty = []
        for key, value in table.values.items():
            if not value and not (is_text and self._held_out):
                empty.append(key)
            elif (tidy := " ".join(value.split())) != value:
                table.values[key] = tidy
        for key in empty:
            cause = "the transcript is empty" if is_text else "the label is empty"
            self._reject(key, name, f"{cause} [{name}:{table.lines[key]}]")
            del table.values[key]
        self._keep(name, table.values)

    def audio(self, name: str) -> None:
        segmented = has_segments(self._directory, name)
        index_name = "segments" if segmented else name
        index = self._scan(index_name, name)
        recordings = scan_table(self._directory / name) if segmented else index
        resolver = Resolver.for_index(self._directory)
        locations = recordings.values
        for key, value in locations.items():
            if (resolved := resolver.resolve(value)) != value:
                locations[key] = resolved

        unusable = []

        def reject(key: str, reason: object) -> None:
            unusable.append(key)
            self._reject(key, index_name, f"{reason} [{index_name}:{index.lines[key]}]")

        sources = {}
        for key, value in index.values.items():
            try:
                sources[key] = parse_segment(value, locations) if segmented else AudioSource(value)
            except AudioError as error:
                conflict = recordings.conflicts.get(value.split()[0]) if value else None
                self._stop_if_ambiguous(conflict)
                reject(key, conflict or error)
        for key, reason in self._measure(name, sources).items():
            reject(key, reason)
        for key in unusable:
            del index.values[key]
        if segmented:
            used = set()
            for (key, value), source in zip(index.values.items(), sources.values(), strict=True):
                used.add(recording := value.split()[0])
                index.values[key] = format_segment(recording, source)
            self._write("segments", index.values)
            locations = {key: value for key, value in locations.items() if key in used}
        self._write(name, locations)

    def dialogues(self, name: str) -> None:
        dialogues, faults = read_dialogues(self._directory / name)
        for reason in faults.values():
            self._stop_if_ambiguous(reason)
        self._ids[name] = sorted({*dialogues, *faults})
        texts, sources = {}, {}
        for key, turns in dialogues.items():
            for number, turn in enumerate(turns):
                if turn.modality == "audio":
                    sources[f"{key}#{number}"] = AudioSource(turn.content)
                elif turn.content or self._held_out:
                    texts[f"{key}#{number}"] = turn.content
                else:
                    faults[key] = f"a message is empty (turn {number})"
        for turn_id, reason in self._measure("dialogue.scp", sources).items():
            faults[turn_id.rpartition("#")[0]] = reason
        for turn_id in sources:
            if (seconds := self._seconds.pop(turn_id, None)) is not None:
                key = turn_id.rpartition("#")[0]
                self._seconds[key] = self._seconds.get(key, 0.0) + seconds
        for key, reason in faults.items():
            self._reject(key, name, reason)
        # A test dialogue with unreadable audio keeps its layout: its reference is still scored.
        layouts = {
            key: " ".join(f"{turn.role}:{turn.modality}" for turn in turns)
            for key, turns in dialogues.items()
            if self._held_out or key not in faults
        }
        self._keep("dialogue", layouts)
        self._keep("dialogue_text", texts)
        self._write("dialogue.scp", {key: source.location for key, source in sources.items()})

    def finish(self) -> Report:
        # Labels describe utterances; an id that only they know is not one.
        content = [name for name in self._ids if modality_of(name) != "label"] or list(self._ids)
        self._add_earlier_rejections(content)
        ids = self._ids[content[0]]
        if any(own != ids for own in self._ids.values()):
            ids = self._join_ids(content)
        rejected = sorted(self._rejected.values())
        if self._output is not None:
            write_rows(self._output / "ids", ((key, "") for key in ids))
            durations = ((key, f"{seconds:.6f}") for key, seconds in sorted_rows(self._seconds))
            write_rows(self._output / "utt2dur", durations)
            write_rejections(self._output / REJECTED_FILE, rejected)
        seconds = sum(value for key, value in self._seconds.items() if key not in self._rejected)
        usable = sum(key not in self._rejected for key in ids)
        return Report(usable, round(seconds, 6), rejected, self._digests)

    def _add_earlier_rejections(self, content: list[str]) -> None:
        """What `prepare` left out of the tables, unless the user has put it back since."""
        if (self._directory / REJECTED_FILE).is_file():
            complete = set(self._ids[content[0]]).intersection(*map(self._ids.__getitem__, content))
            for key, name, reason in read_rejections(self._directory / REJECTED_FILE):
                if key not in complete:
                    self._stop_if_ambiguous(reason)
                    self._reject(key, name, reason)

    def _join_ids(self, content: list[str]) -> list[str]:
        """The ids of the `content` tables together. Lists each id that some table lacks."""
        first = self._ids[content[0]]
        ids = set(first)
        for name in content[1:]:
            if first and self._ids[name] and ids.isdisjoint(self._ids[name]):
                raise UserError(
                    f"{self._directory}: {content[0]} and {name} share no id: one has "
                    f"{first[0][:80]!r}, the other {self._ids[name][0][:80]!r}. "
                    "Each line must start with the utterance id and a space."
                )
            ids.update(self._ids[name])
        for name, own in self._ids.items():
            index_name = "segments" if has_segments(self._directory, name) else name
            missing = ids.difference(own)
            if missing and self._held_out and modality_of(name) == "text":
                raise UserError(
                    f"{self._directory / name} has no reference for {min(missing)!r} "
                    f"({len(missing)} missing in all). A test set is scored whole: add the "
                    "missing lines, or remove those utterances from every file."
                )
            for key in missing:
                self._reject(key, index_name, f"the id is missing from {index_name}")
            for key in own if name not in content else ():
                if key not in ids and key not in self._rejected:
                    self._reject(key, content[0], f"the id is missing from {content[0]}")
        return sorted(ids)

    def _scan(self, file_name: str, name: str) -> ScannedTable:
        table = scan_table(self._directory / file_name)
        self._ids[name] = sorted([*table.values, *table.conflicts])
        for key, reason in table.conflicts.items():
            self._stop_if_ambiguous(reason)
            self._reject(key, file_name, reason)
        return table

    def _stop_if_ambiguous(self, reason: str | None) -> None:
        if self._held_out and reason and reason.startswith(CONFLICT):
            raise UserError(f"{reason}. Rename or delete one of the two lines.")

    def _measure(self, name: str, sources: dict[str, AudioSource]) -> dict[str, str]:
        """Clip the ends in `sources`, and move its unusable entries out, with their reasons."""
        infos = self._inspect_all(
            name, dict.fromkeys(source.location for source in sources.values())
        )
        clips, faults = {}, {}
        for key, source in sources.items():
            info = infos[source.location]
            if isinstance(info, str):
                faults[key] = info
                continue
            try:
                first, last = frame_range(source, info)
            except AudioError as error:
                faults[key] = str(error)
                continue
            if source.end is not None and source.end > info.frames / info.rate:
                sources[key] = source._replace(end=info.frames / info.rate)
            channel = "" if source.channel is None or info.channels == 1 else f":{source.channel}"
            clips[key] = f"{info.digest}{channel} {first} {last} {info.rate}"
            self._seconds.setdefault(key, (last - first) / info.rate)
        for key in faults:
            del sources[key]
        self._digests[name] = _table_digest(clips)
        self._write(name + CLIPS_SUFFIX, clips)
        return faults

    def _inspect_all(self, name: str, locations: Collection[str]) -> dict[str, AudioInfo | str]:
        infos = {}
        # Threads are enough: decoding, hashing and commands all run outside the interpreter lock.
        with (
            Progress(
                f"checking {self._directory.name}/{name}", len(locations), "files"
            ) as progress,
            ThreadPool(max(1, self._jobs)) as pool,
        ):
            chunk = min(32, 1 + len(locations) // 1000)
            results = (
                pool.imap(_inspect, locations, chunk)
                if self._jobs > 1
                else map(_inspect, locations)
            )
            for location, info in zip(locations, results, strict=True):
                infos[location] = info
                progress.advance()
        return infos

    def _reject(self, key: str, name: str, reason: str) -> None:
        if earlier := self._rejected.get(key):
            name, reason = earlier.file, f"{earlier.reason}; {reason}"
        self._rejected[key] = Rejection(key, name, reason)

    def _keep(self, name: str, table: Mapping[str, str]) -> None:
        self._digests[name] = _table_digest(table)
        self._write(name, table)

    def _write(self, name: str, table: Mapping[str, str]) -> None:
        if self._output is not None:
            write_table(self._output / name, table)


def _table_digest(table: Mapping[str, str]) -> str:
    content = hashlib.sha256()
    for key, value in sorted_rows(table):
        content.update(f"{key} {value}\n".encode())
    return content.hexdigest()[:16]
