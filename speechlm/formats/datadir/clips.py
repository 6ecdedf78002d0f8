"""Checking that clips can be decoded and fit their recordings."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path

from speechlm.formats.audio import AudioError
from speechlm.formats.audio.cutting import frame_range
from speechlm.formats.audio.loading import inspect_audio
from speechlm.formats.audio.locations import (
    AudioSource,
    is_command,
    is_mixture,
    location_of,
    source_of,
    started_from,
    stream_of,
)
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.spool import Row, Spool, batched
from speechlm.progress import counted

_RUNS_PER_JOB = 4

Reject = Callable[[str, int, str], None]
"""Is told the id, the line and the fault of a clip that cannot be used."""


def measure_clips(
    clips: Iterable[Row], reject: Reject, label: str, jobs: int, root: Path | None
) -> Iterator[Row]:
    """From (id, line, source) to (id, source cut at its end, value for `.clips`, seconds)."""
    # A plain tuple is stored several times as fast as a named one.
    clips = Spool((key, line, tuple(source), _as_segment(source)) for key, line, source in clips)
    locations = DiskSet.of((segment or source)[0] for _, _, source, segment in clips)
    infos = DiskTable(counted(_inspect_all(locations, jobs, root), label, len(locations), "files"))
    for key, line, fields, segment in clips:
        source = AudioSource(*(segment or fields))
        try:
            if isinstance(info := infos[source.location], str):
                raise AudioError(info)
            frames, rate, channels, digest = info
            first, last = frame_range(source, frames, rate, channels)
        except AudioError as error:
            reject(key, line, str(error))
            continue
        if not segment and source.end is not None and source.end > frames / rate:
            fields = tuple(source._replace(end=frames / rate))
        channel = "" if source.channel is None or channels == 1 else f":{source.channel}"
        yield key, fields, f"{digest}{channel} {first} {last} {rate}", (last - first) / rate


def _as_segment(source: AudioSource) -> tuple | None:
    """A mixture that is only a part of a file is measured as one, so that overlaps are found."""
    if not is_mixture(source.location) or source != AudioSource(source.location):
        return None
    part = source_of(source.location)
    # A track is never run.
    is_file = part.location.startswith("/") and not is_command(part.location)
    return tuple(part) if is_file and location_of(part) == source.location else None


def _inspect_all(locations: Collection[str], jobs: int, root: Path | None) -> Iterator[Row]:
    """Each location with its `AudioInfo`, or the reason why it has none."""

    def inspect(location: str) -> Row:
        try:
            return location, tuple(inspect_audio(started_from(root, location)))
        except AudioError as error:
            return location, str(error)

    if jobs < 2:
        yield from map(inspect, locations)
        return
    few = min(32, 1 + len(locations) // 1000)
    # Threads are enough: decoding, hashing and commands all run outside the interpreter lock.
    with ThreadPool(jobs) as pool:
        begun: deque[AsyncResult[list[Row]]] = deque()  # `imap` would queue all at once.
        for stream, own in groupby(locations, stream_of):
            # One thread takes on a few files, or a shard that must be read from its start.
            for run in batched(own, len(locations) if stream else few):
                begun.append(pool.map_async(inspect, run, chunksize=len(run)))
                if len(begun) > _RUNS_PER_JOB * jobs:
                    yield from begun.popleft().get()
        for result in begun:
            yield from result.get()
