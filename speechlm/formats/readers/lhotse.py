"""Lhotse's cuts, and its recordings with supervisions."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.audio.locations import Track, format_mixture
from speechlm.formats.datadir.duplicates import without_duplicates
from speechlm.formats.json_records import Record, read_records
from speechlm.formats.readers.columns import cells_of
from speechlm.formats.readers.entries import Entry
from speechlm.formats.readers.fields import AudioFinder, scalar, seconds
from speechlm.formats.spool import Row, Spool, key_of

_SAME_TIME_SECONDS = 0.001


@contextmanager
def _reading(path: Path, position: int) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f"{path}:{position}: the Lhotse entry lacks {error}.") from error
    except (TypeError, AttributeError, IndexError, ValueError, UserError) as error:
        raise UserError(f"{path}:{position}: not an entry that Lhotse writes ({error}).") from error


def cut_entries(path: Path, *, whole_cuts: bool = False) -> Iterator[Entry]:
    """One utterance for each supervision; with `whole_cuts`, only the audio of each cut."""
    finder = AudioFinder(path)

    def rows() -> Iterator[Row]:
        for position, cut in read_records(path):
            with _reading(path, position):
                entries = _cut_entries(position, cut, finder, whole_cuts)
            unsupervised = not cut.get("supervisions") and "tracks" not in cut
            yield from ((position, entry.as_row(), unsupervised) for entry in entries)

    spool = Spool(rows())
    transcribed = any(Entry.from_row(row).text for _, row, _ in spool)

    def final(row: Row, unsupervised: bool) -> Entry:
        entry = Entry.from_row(row)
        # Among transcribed cuts these are the pauses, as cutting into windows leaves them.
        if transcribed and unsupervised:
            entry.audio, entry.fault = None, "the cut has no supervision"
        return entry

    return (final(row, unsupervised) for _, row, unsupervised in spool)


def recording_entries(path: Path) -> Iterator[Entry]:
    """Each whole recording, without text."""
    finder = AudioFinder(path)
    for name, recording, position in _by_field(path, "id"):
        with _reading(path, position):
            entry = _entry(position, {"id": name}, 0.0, recording, finder)
        yield entry


def supervision_entries(
    recording_paths: Iterable[Path], paths: Iterable[Path]
) -> Iterator[tuple[Path, Iterator[Entry]]]:
    """Each file of supervisions with its entries. A recording may be in any of the shards."""
    shards = list(recording_paths)
    finder = AudioFinder(shards[0])
    recordings, found = without_duplicates(
        (name, recording, (number, position))
        for number, path in enumerate(shards)
        for name, recording, position in _by_field(path, "id")
    )
    for _, (name, _, (number, position)), _ in found.conflicts:
        with _reading(shards[number], position):
            raise UserError(f"the id {name!r} is used for two recordings")

    def entries(path: Path) -> Iterator[Entry]:
        spans = Spool(_by_field(path, "recording_id"))
        owners = recordings.get_many(map(key_of, spans))
        for (name, span, position), recording in zip(spans, owners, strict=True):
            with _reading(path, position):
                entry = _entry(position, span, 0.0, recording, finder)
            if recording is None:
                entry.fault = f"the recording is unknown ({name!r} is not in {shards[0].name})"
            yield entry

    return ((path, entries(path)) for path in paths)


def _by_field(path: Path, field: str) -> Iterator[tuple[str, Record, int]]:
    for position, record in read_records(path):
        with _reading(path, position):
            key = scalar(record[field], field)
        yield key, record, position


def _cut_entries(position: int, cut: Record, finder: AudioFinder, whole: bool) -> list[Entry]:
    if "tracks" in cut:
        return [_mixed_entry(position, cut, finder, whole)]
    recording = cut.get("recording")
    supervisions = [] if whole else cut.get("supervisions")
    if not supervisions:
        return [_entry(position, cut, 0.0, recording, finder)]
    start = _time(cut, "start")
    entries = [
        _entry(position, _within(cut, supervision), start, recording, finder)
        for supervision in supervisions
    ]
    # A supervision that overhangs is in the next cut too; under its own id it is used once.
    inside = _time(supervisions[0], "start"), _time(cut, "duration") - _end(supervisions[0])
    if len(entries) == 1 and min(inside) > -_SAME_TIME_SECONDS:
        entries[0].id = scalar(cut["id"], "id")
    return entries


def _within(cut: Record, supervision: Record) -> Record:
    custom = (cut.get("custom") or {}) | (supervision.get("custom") or {})
    return {"channel": cut.get("channel"), **supervision, "custom": custom}


def _describe(entry: Entry, span: Record) -> None:
    entry.language = scalar(span.get("language"), "language")
    others = {name: span.get(name) for name in ("gender", "alignment")} | (span.get("custom") or {})
    cells = dict(cell for name, value in others.items() for cell in cells_of(name, value))
    entry.set, entry.columns = cells.pop("split", ""), tuple(cells.items())


def _time(record: Record, key: str) -> float:
    time = seconds(record.get(key, 0.0), key)
    if time is None:
        raise UserError(f"{key} has no value")
    return time


def _end(record: Record) -> float:
    return _time(record, "start") + _time(record, "duration")


def _entry(
    position: int, span: Record, offset: float, recording: Record | None, finder: AudioFinder
) -> Entry:
    entry = Entry(position, scalar(span["id"], "id"))
    entry.speaker = scalar(span.get("speaker"), "speaker")
    _describe(entry, span)
    if span.get("text") is not None:
        entry.text = scalar(span["text"], "text")
    try:
        if recording is None:
            raise AudioError("the cut has no recording (features alone cannot be used)")
        tracks = _tracks(recording, span.get("channel"), finder)
    except AudioError as error:
        entry.fault = str(error)
        return entry
    start, end = round(offset + _time(span, "start"), 7), round(offset + _end(span), 7)
    to_the_end = (
        "duration" not in span or abs(end - _time(recording, "duration")) < _SAME_TIME_SECONDS
    )
    if len(tracks) == 1 and tracks[0].speed == 1:  # Its volume makes no difference to its words.
        location, channel = tracks[0].file, tracks[0].channel
    else:
        location, channel = format_mixture(tracks), None
    entry.audio = AudioSource(location, start, None if to_the_end else end, channel)
    return entry


def _mixed_entry(position: int, cut: Record, finder: AudioFinder, whole: bool) -> Entry:
    """A mixed, joined or padded cut is one utterance, with all its words in the order of time."""
    audible = [track for track in cut["tracks"] if not track.get("mute")]
    audible.sort(key=lambda track: not track.get("is_snr_reference"))
    parts = [
        (_time(track, "offset") + _time(part, "start"), part)
        for track in audible
        for part in track["cut"].get("supervisions", [])
    ]
    parts.sort(key=lambda pair: pair[0])
    entry = Entry(position, scalar(cut["id"], "id"))
    if not whole:
        entry.text = " ".join(scalar(part.get("text"), "text") for _, part in parts)
        speakers = {scalar(part.get("speaker"), "speaker") for _, part in parts}
        entry.speaker = speakers.pop() if len(speakers) == 1 else ""
        spans = [_within(cut, part) for _, part in parts] or [cut]
        shared = {k: v for k, v in spans[0].items() if all(s.get(k) == v for s in spans)}
        _describe(entry, shared)
    tracks = []
    try:
        _speed_and_gain(cut, allowed=())
        for track in (track for track in audible if track.get("type") != "PaddingCut"):
            inner = track["cut"]
            if not inner.get("recording"):
                raise AudioError("a track of the cut has no recording")
            snr = None if track.get("is_snr_reference") else track.get("snr")
            for part in _tracks(inner["recording"], inner.get("channel"), finder):
                start, end = _time(inner, "start") * part.speed, _end(inner) * part.speed
                offset = _time(track, "offset")
                tracks.append(part._replace(start=start, end=end, offset=offset, snr=snr))
        length = max(_time(track, "offset") + _time(track["cut"], "duration") for track in audible)
        entry.audio = AudioSource(format_mixture(tracks, length))
    except AudioError as error:
        entry.fault = str(error)
    return entry


def _speed_and_gain(
    record: Record, allowed: tuple[str, ...] = ("Resample", "Speed", "Volume")
) -> tuple[float, float]:
    factors = {"Speed": 1.0, "Volume": 1.0}
    for transform in record.get("transforms") or []:
        if (name := transform["name"]) not in allowed:
            raise AudioError(
                f"the audio has a transform that is not applied ({name}; "
                "export it with CutSet.save_audios)"
            )
        if name in factors:
            factors[name] *= float(transform["kwargs"]["factor"])
    return factors["Speed"], factors["Volume"]


def _tracks(recording: Record, channel: Any, finder: AudioFinder) -> list[Track]:
    """The files, or channels of them, whose mean is the wanted channels."""
    speed, gain = _speed_and_gain(recording)
    wanted = [channel] if isinstance(channel, int) else channel
    found: list[tuple[str, int | None]] = []
    for source in recording["sources"]:
        indices = [n for n, name in enumerate(source["channels"]) if not wanted or name in wanted]
        if not indices:
            continue
        if source["type"] == "command":
            raise AudioError(
                f"commands are run only from wav.scp, not from a manifest ({source['source']})"
            )
        if source["type"] not in ("file", "url"):
            raise AudioError(
                f"the audio is not in a file (its source has the type {source['type']!r})"
            )
        file = finder.locate(scalar(source["source"], "source"))
        found += (
            [(file, None)]
            if len(indices) == len(source["channels"])
            else [(file, n) for n in indices]
        )
    if not found:
        raise AudioError(f"the recording has no such channel ({channel})")
    return [Track(file, channel=n, speed=speed, gain=gain / len(found)) for file, n in found]
