"""Lhotse's cuts, and its recordings with supervisions."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.audio.locations import Track, format_mixture
from speechlm.formats.datadir.tables import unique_rows
from speechlm.formats.json_records import Record, read_records
from speechlm.formats.listing import MANIFEST_NAME, paths_in
from speechlm.formats.readers.columns import cells_of
from speechlm.formats.readers.entries import Entry
from speechlm.formats.readers.fields import AudioFinder, scalar, seconds
from speechlm.formats.readers.json_manifest import first_record, is_manifest
from speechlm.formats.readers.names import role_of, series_of
from speechlm.formats.spool import Row
from speechlm.text_files import note_input

_SAME_TIME_SECONDS = 0.001


@contextmanager
def _reading(path: Path, position: int) -> Iterator[Entry]:
    """Gives a blank entry for the record, and reports whatever is malformed in that."""
    try:
        yield Entry(str(path), position)
    except KeyError as error:
        raise UserError(f"{path}:{position}: the Lhotse entry lacks {error}.") from error
    except (TypeError, AttributeError, IndexError, ValueError, UserError) as error:
        raise UserError(f"{path}:{position}: not an entry that Lhotse writes ({error}).") from error


def is_cuts(path: Path, record: Record) -> bool:
    return str(record.get("type")).endswith("Cut") or "supervisions" in record


def is_recordings(path: Path, record: Record) -> bool:
    return "sources" in record and "sampling_rate" in record


def is_supervisions(path: Path, record: Record) -> bool:
    return "recording_id" in record and "start" in record and not is_manifest(path, record)


def read_cuts(paths: list[Path]) -> Iterator[Entry]:
    """One utterance for each supervision."""
    for path in paths:
        has_text = any(entry.text for entry in _cuts(path, needs_supervision=False))
        # Among transcribed cuts the others are pauses, as cutting into windows leaves them.
        yield from _cuts(path, needs_supervision=has_text)


def read_recordings(paths: list[Path]) -> Iterator[Entry]:
    """With their supervisions, if these lie beside them."""
    kinds_in = cache(_kinds_in)
    supervisions: set[Path] = set()
    for path in paths:
        own = _partners(path, "recordings", "supervisions", kinds_in(path.parent))
        supervisions.update(own)
        if not own:
            yield from whole_recordings(path)
    yield from read_supervisions(sorted(supervisions))


def read_supervisions(paths: list[Path]) -> Iterator[Entry]:
    kinds_in, recordings_in = cache(_kinds_in), lru_cache(1)(_recordings_by_id)
    for path in paths:
        shards = _partners(path, "supervisions", "recordings", kinds_in(path.parent))
        if not shards:
            raise UserError(f"{path} holds Lhotse supervisions. Put their recordings beside it.")
        recordings, finder = recordings_in(shards), AudioFinder(path)
        for position, span in read_records(path):
            with _reading(path, position) as entry:
                name = scalar(span["recording_id"], "recording_id")
                _fill(entry, span, 0.0, recordings.get(name), finder)
            if name not in recordings:
                entry.fault = f"the recording is unknown ({name!r} is not in {shards[0].name})"
            yield entry


def whole_recordings(path: Path) -> Iterator[Entry]:
    finder = AudioFinder(path)
    for position, recording in read_records(path):
        with _reading(path, position) as entry:
            yield _fill(entry, {"id": recording["id"]}, 0.0, recording, finder)


def whole_cuts(path: Path) -> Iterator[Entry]:
    """One utterance for each cut, whatever its supervisions."""
    finder = AudioFinder(path)
    for position, cut in read_records(path):
        with _reading(path, position) as entry:
            yield from _cut_entries(entry, cut | {"supervisions": []}, finder)


def _cuts(path: Path, needs_supervision: bool) -> Iterator[Entry]:
    finder = AudioFinder(path)
    for position, cut in read_records(path):
        with _reading(path, position) as blank:
            for entry in _cut_entries(blank, cut, finder):
                if needs_supervision and not cut.get("supervisions") and "tracks" not in cut:
                    entry.audio, entry.fault = None, "the cut has no supervision"
                yield entry


def _kinds_in(folder: Path) -> dict[Path, str]:
    note_input(folder)
    kinds = {}
    for path in filter(Path.is_file, paths_in(folder, MANIFEST_NAME.fullmatch)):
        try:
            if is_recordings(path, record := first_record(path) or {}):
                kinds[path] = "recordings"
            elif is_supervisions(path, record):
                kinds[path] = "supervisions"
        except UserError:
            kinds[path] = "unreadable"  # If its name says that it is needed, reading it stops.
    return kinds


def _partners(path: Path, kind: str, wanted: str, kinds: dict[Path, str]) -> tuple[Path, ...]:
    """The supervisions that go with recordings, or the reverse, in all their shards."""
    namesake = series_of(path.name.replace(kind, wanted))
    alike = (other for other in kinds if kind in path.name and series_of(other.name) == namesake)
    if found := tuple(other for other in alike if kinds[other] in (wanted, "unreadable")):
        return found
    others = [other for other in kinds if kinds[other] == wanted]
    own = [other for other in others if role_of(other.name) == role_of(path.name)] or others
    if len({series_of(other.name) for other in own}) > 1:
        raise UserError(
            f"{path}: cannot tell which {wanted} go with it. Name the two files alike, as in "
            "recordings_train.jsonl.gz and supervisions_train.jsonl.gz."
        )
    return tuple(own)


def _recordings_by_id(shards: tuple[Path, ...]) -> Mapping[str, Record]:
    def rows() -> Iterator[Row]:
        for path in shards:
            for position, recording in read_records(path):
                with _reading(path, position):
                    yield scalar(recording["id"], "id"), recording, position, str(path)

    recordings, conflicts = unique_rows(rows())
    for _, (name, _, position, path) in conflicts:
        raise UserError(f"{path}:{position}: another recording has the id {name!r}. Rename one.")
    return recordings


def _cut_entries(blank: Entry, cut: Record, finder: AudioFinder) -> list[Entry]:
    if "tracks" in cut:
        return [_fill_from_tracks(blank, cut, finder)]
    recording, supervisions = cut.get("recording"), cut.get("supervisions")
    if not supervisions:
        return [_fill(blank, cut, 0.0, recording, finder)]
    entries = [
        _fill(copy(blank), _within(cut, supervision), _time(cut, "start"), recording, finder)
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
    entry.speaker = scalar(span.get("speaker"), "speaker")
    entry.language = scalar(span.get("language"), "language")
    others = {name: span.get(name) for name in ("gender", "alignment")} | (span.get("custom") or {})
    cells = (cell for name, value in others.items() for cell in cells_of(name, value).items())
    entry.columns = {name: value for name, value in cells if value}
    entry.set = entry.columns.pop("split", "")


def _time(record: Record, key: str) -> float:
    time = seconds(record.get(key, 0.0), key)
    if time is None:
        raise UserError(f"{key} has no value")
    return time


def _end(record: Record) -> float:
    return _time(record, "start") + _time(record, "duration")


def _fill(
    entry: Entry, span: Record, offset: float, recording: Record | None, finder: AudioFinder
) -> Entry:
    """From a supervision or a cut, whose times count from `offset`."""
    entry.id = scalar(span["id"], "id")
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


def _fill_from_tracks(entry: Entry, cut: Record, finder: AudioFinder) -> Entry:
    """A mixed, joined or padded cut is one utterance, with all its words in the order of time."""
    audible = [track for track in cut["tracks"] if not track.get("mute")]
    audible.sort(key=lambda track: not track.get("is_snr_reference"))
    parts = [
        (_time(track, "offset") + _time(part, "start"), part)
        for track in audible
        for part in track["cut"].get("supervisions", [])
    ]
    parts.sort(key=lambda pair: pair[0])
    entry.id = scalar(cut["id"], "id")
    entry.text = " ".join(scalar(part.get("text"), "text") for _, part in parts)
    spans = [_within(cut, part) for _, part in parts] or [cut]
    shared = {
        key: value for key, value in spans[0].items() if all(s.get(key) == value for s in spans)
    }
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
