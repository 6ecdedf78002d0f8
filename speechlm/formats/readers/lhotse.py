"""Lhotse's cuts, also as Shar, and its recordings with supervisions."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.audio.locations import Track, format_mixture, is_mixture, location_of
from speechlm.formats.audio.resolver import first_rows
from speechlm.formats.datadir.tables import unique_rows
from speechlm.formats.json_records import Record, read_records
from speechlm.formats.listing import MANIFEST_NAME, paths_in
from speechlm.formats.readers.audio_finder import AudioFinder
from speechlm.formats.readers.columns import cells_of
from speechlm.formats.readers.entries import Entry, as_speaker
from speechlm.formats.readers.fields import scalar
from speechlm.formats.readers.json_manifest import first_record, is_manifest
from speechlm.formats.readers.names import role_of, series_of
from speechlm.formats.readers.shar import cuts_with_fields
from speechlm.formats.readers.times import seconds
from speechlm.formats.spool import ordered
from speechlm.text_files import note_input

_SAME_TIME_SECONDS = 0.001
_SAME_LENGTH_SECONDS = 0.5


def is_cuts(path: Path, record: Record) -> bool:
    return str(record.get("type")).endswith("Cut") or "supervisions" in record


def is_recordings(path: Path, record: Record) -> bool:
    return _is_recording(record)


def _is_recording(value: Any) -> bool:
    return isinstance(value, dict) and "sources" in value and "sampling_rate" in value


def is_features(record: Record) -> bool:
    return "storage_type" in record


def is_supervisions(path: Path, record: Record) -> bool:
    is_other = is_features(record) or is_manifest(path, record)
    return "recording_id" in record and "start" in record and not is_other


def read_cuts(paths: list[Path]) -> Iterator[Entry]:
    """One utterance for each supervision."""
    for path, cuts in cuts_with_fields(paths):
        has_text = any(entry.text for entry in _entries(path, read_records(path)))
        # Among transcribed cuts the others are pauses, as cutting into windows leaves them.
        yield from _entries(path, cuts, needs_supervision=has_text)


def read_recordings(paths: list[Path]) -> Iterator[Entry]:
    """With their supervisions, if these lie beside them."""
    partners = _partners(paths, "recordings", "supervisions")
    for path in paths:
        if not partners[path]:
            yield from _whole_recordings(path)
    yield from read_supervisions(sorted(set().union(*partners.values())))


def read_supervisions(paths: list[Path]) -> Iterator[Entry]:
    recordings_in = lru_cache(1)(_recordings_by_id)
    for path, shards in _partners(paths, "supervisions", "recordings").items():
        if not shards:
            raise UserError(f"{path} holds Lhotse supervisions. Put their recordings beside it.")
        recordings = recordings_in(shards)
        # In the order of the recordings, which are then looked up quickest.
        spans = ordered((str(span.get("recording_id")), n, span) for n, span in read_records(path))
        cuts = (
            (line, {"id": span.get("id"), "recording": recordings.get(key), "supervisions": [span]})
            for key, line, span in spans
        )
        try:
            yield from _entries(path, cuts)
        except UserError:
            for shard in shards:  # If the fault is a recording's, name its own file and line.
                own = ((line, one | {"recording": one}) for line, one in read_records(shard))
                deque(_entries(shard, own), 0)
            raise


def read_whole(folder: Path) -> Iterator[Entry]:
    """One utterance for each cut, whatever its supervisions; or else for each recording."""
    note_input(folder)
    if (path := folder / "cuts.jsonl.gz").exists():
        return _entries(path, ((n, cut | {"supervisions": []}) for n, cut in read_records(path)))
    return _whole_recordings(folder / "recordings.jsonl.gz")


def _whole_recordings(path: Path) -> Iterator[Entry]:
    cuts = ((line, {"id": one.get("id"), "recording": one}) for line, one in read_records(path))
    return _entries(path, cuts)


def _entries(
    path: Path, cuts: Iterable[tuple[int, Record]], needs_supervision: bool = False
) -> Iterator[Entry]:
    """From cuts with their lines. Whatever is malformed in one is reported."""
    first, cuts = first_rows(cuts)
    finder = AudioFinder(path, list(_files_in([cut for _, cut in first])))
    for line, cut in cuts:
        try:
            entries = _of_cut(cut, Entry(str(path), line), finder)
        except KeyError as error:
            raise UserError(f"{path}:{line}: the Lhotse entry lacks {error}.") from error
        except (TypeError, AttributeError, IndexError, ValueError, UserError) as error:
            raise UserError(f"{path}:{line}: not an entry that Lhotse writes ({error}).") from error
        if needs_supervision and not cut.get("supervisions") and "tracks" not in cut:
            entries[0].audio, entries[0].fault = None, "the cut has no supervision"
        yield from entries


def _files_in(value: Any) -> Iterator[str]:
    """The source of every recording, however deep in a cut it lies."""
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), list):
            pending += value
        elif isinstance(value, dict):
            if value.get("type") == "file" and isinstance(value.get("source"), str):
                yield value["source"]
            pending += value.values()


def _partners(paths: list[Path], kind: str, wanted: str) -> dict[Path, tuple[Path, ...]]:
    """The supervisions that go with recordings, or the reverse, in all their shards."""
    is_wanted = is_recordings if wanted == "recordings" else is_supervisions

    @lru_cache(1)
    def find(folder: Path, series: str) -> tuple[Path, ...]:
        note_input(folder)
        files = [one for one in paths_in(folder, MANIFEST_NAME.fullmatch) if ".json" in one.name]
        namesake = kind in series and series.replace(kind, wanted)
        if alike := tuple(one for one in files if series_of(one.name) == namesake):
            return alike
        others = [one for one in files if is_wanted(one, first_record(one) or {})]
        own = [one for one in others if role_of(one.name) == role_of(series)] or others
        if len({series_of(one.name) for one in own}) > 1:
            raise UserError(
                f"{folder}: cannot tell which {wanted} go with {series}. Name the two files "
                "alike, as in recordings_train.jsonl.gz and supervisions_train.jsonl.gz."
            )
        return tuple(own)

    return {path: find(path.parent, series_of(path.name)) for path in paths}


def _recordings_by_id(shards: tuple[Path, ...]) -> Mapping[str, Record]:
    recordings, conflicts = unique_rows(
        (str(recording.get("id")), recording, line, f"{path}:{line}")
        for path in shards
        for line, recording in read_records(path)
    )
    for _, (name, _, _, place) in conflicts:
        raise UserError(f"{place}: another recording has the id {name!r}. Rename one.")
    return recordings


def _of_cut(cut: Record, blank: Entry, finder: AudioFinder) -> list[Entry]:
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


def _describe(entry: Entry, span: Record, recording: Record | None, finder: AudioFinder) -> None:
    """After its audio is known, which is a part of `recording`."""
    entry.speaker = as_speaker(scalar(span.get("speaker"), "speaker"))
    entry.language = scalar(span.get("language"), "language")
    others = {name: span.get(name) for name in ("gender", "alignment")} | (span.get("custom") or {})
    for name, value in others.items():
        if _is_recording(value):
            try:
                others[name] = _further_clip(entry.audio, recording, others, name, finder)
            except AudioError as error:
                others[name], entry.fault = "", entry.fault or f"{error} (in {name})"
    entry.columns = {name: value for name, value in cells_of(others.items()).items() if value}
    entry.set = entry.columns.pop("split", "")


def _further_clip(
    audio: AudioSource | None,
    recording: Record | None,
    custom: Record,
    name: str,
    finder: AudioFinder,
) -> str:
    """A custom recording, such as the clean speech. As long as the cut's own, it is cut alike."""
    tracks = _tracks(custom[name], custom.get(f"{name}_channel_selector"), finder)
    source = _source(tracks)
    if audio and recording and not custom.get(f"{name}_unaligned"):
        longer = _time(custom[name], "duration") - _time(recording, "duration")
        if abs(longer) <= _SAME_LENGTH_SECONDS:
            source = source._replace(start=audio.start, end=audio.end)
    if is_mixture(source.location) and source != AudioSource(source.location):
        return format_mixture([_part_of(track, source.start, source.end) for track in tracks])
    return location_of(source)


def _part_of(track: Track, start: float, end: float | None) -> Track:
    return track._replace(start=start * track.speed, end=end and end * track.speed)


def _source(tracks: list[Track]) -> AudioSource:
    if len(tracks) == 1 and tracks[0].speed == 1:  # Its volume makes no difference to its words.
        return AudioSource(tracks[0].file, channel=tracks[0].channel)
    return AudioSource(format_mixture(tracks))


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
    if span.get("text") is not None:
        entry.text = scalar(span["text"], "text")
    try:
        if recording is None:
            name = span.get("recording_id", entry.id)
            raise AudioError(f"the recording is unknown ({name!r}; features alone cannot be used)")
        source = _source(_tracks(recording, span.get("channel"), finder))
        start, end = round(offset + _time(span, "start"), 7), round(offset + _end(span), 7)
        to_the_end = (
            "duration" not in span or abs(end - _time(recording, "duration")) < _SAME_TIME_SECONDS
        )
        entry.audio = source._replace(start=start, end=None if to_the_end else end)
    except AudioError as error:
        entry.fault = str(error)
    _describe(entry, span, recording, finder)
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
    _describe(entry, shared, None, finder)
    tracks = []
    try:
        _speed_and_gain(cut, allowed=())
        for track in (track for track in audible if track.get("type") != "PaddingCut"):
            inner = track["cut"]
            if not inner.get("recording"):
                raise AudioError("a track of the cut has no recording")
            snr = None if track.get("is_snr_reference") else track.get("snr")
            for part in _tracks(inner["recording"], inner.get("channel"), finder):
                part = _part_of(part, _time(inner, "start"), _end(inner))
                tracks.append(part._replace(offset=_time(track, "offset"), snr=snr))
        if not tracks:
            raise AudioError("every track of the cut is muted or is padding")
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
    # A table's export may have turned 1 into 1.0 or "1".
    wanted = {float(c) for c in (channel if type(channel) is list else [channel]) if c is not None}
    found: list[tuple[str, int | None]] = []
    for source in recording["sources"]:
        indices = [n for n, c in enumerate(source["channels"]) if not wanted or float(c) in wanted]
        if not indices:
            continue
        if (kind := source["type"]) not in ("file", "url", "command"):
            raise AudioError(f"the audio is not in a file (its source has the type {kind!r})")
        name = scalar(source["source"], "source")
        file = f"{name} |" if kind == "command" else finder.locate(name)
        is_whole = len(indices) == len(source["channels"])
        found += [(file, None)] if is_whole else [(file, n) for n in indices]
    if not found:
        raise AudioError(f"the recording has no such channel ({channel})")
    return [Track(file, channel=n, speed=speed, gain=gain / len(found)) for file, n in found]
