"""Checking that clips can be decoded and fit their recordings. A clip is (id, line, source)."""

from collections.abc import Callable, Collection, Iterable, Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path

from speechlm.formats.audio import AudioError, AudioSource, frame_range
from speechlm.formats.audio.loading import inspect_audio
from speechlm.formats.audio.locations import started_from
from speechlm.formats.datadir import parse_segment, recording_of
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.spool import Row, Spool, batched
from speechlm.progress import Progress

_CHUNKS_PER_JOB = 100

Reject = Callable[[str, int, str], None]
"""Is told the id, the line and the fault of a clip that cannot be used."""


def clips_of_segments(
    index: DiskTable, locations: DiskTable, conflicts: dict[str, str], reject: Reject
) -> Iterator[Row]:
    for key, value, line in index.rows:
        try:
            yield key, line, parse_segment(value, locations)
        except AudioError as error:
            reject(key, line, conflicts.get(recording_of(value)) or str(error))


def measure_clips(
    clips: Iterable[Row], reject: Reject, label: str, jobs: int, root: Path | None
) -> Spool:
    """Rows of (id, source cut at the end of its audio, value for `.clips`, seconds)."""
    # A plain tuple is stored several times as fast as an `AudioSource`.
    clips = Spool((key, line, tuple(source)) for key, line, source in clips)
    infos = _inspect_all(DiskSet.of(source[0] for _, _, source in clips), label, jobs, root)
    return Spool(_fitted(clips, infos, reject))


def _fitted(clips: Spool, infos: DiskTable, reject: Reject) -> Iterator[Row]:
    for key, line, fields in clips:
        source = AudioSource(*fields)
        info = infos[source.location]
        if isinstance(info, str):
            reject(key, line, info)
            continue
        try:
            first, last = frame_range(source, info)
        except AudioError as error:
            reject(key, line, str(error))
            continue
        if source.end is not None and source.end > info.frames / info.rate:
            source = source._replace(end=info.frames / info.rate)
        channel = "" if source.channel is None or info.channels == 1 else f":{source.channel}"
        content = f"{info.digest}{channel} {first} {last} {info.rate}"
        yield key, tuple(source), content, (last - first) / info.rate


def _inspect_all(locations: Collection[str], label: str, jobs: int, root: Path | None) -> DiskTable:
    """Each location's `AudioInfo`, or the reason why it has none."""

    def inspect(location: str) -> Row:
        try:
            return location, inspect_audio(started_from(root, location))
        except AudioError as error:
            return location, str(error)

    def in_threads() -> Iterator[Row]:
        chunk = min(32, 1 + len(locations) // 1000)
        # Threads are enough: decoding, hashing and commands all run outside the interpreter lock.
        with ThreadPool(jobs) as pool:
            # A batch at a time, since `imap` queues all that it is given.
            for batch in batched(locations, _CHUNKS_PER_JOB * chunk * jobs):
                yield from pool.imap(inspect, batch, chunk)

    def rows() -> Iterator[Row]:
        with Progress(label, len(locations), "files") as progress:
            for row in in_threads() if jobs > 1 else map(inspect, locations):
                yield row
                progress.advance()

    return DiskTable(rows())
