"""Decoding any number of recordings, several at once."""

from collections import deque
from collections.abc import Collection, Iterator
from multiprocessing.pool import AsyncResult, ThreadPool

from speechlm.formats.audio import AudioError
from speechlm.formats.audio.loading import inspect_audio
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.spool import Row, batched
from speechlm.progress import Progress

_CHUNKS_AHEAD_PER_JOB = 16


def inspect_all(locations: Collection[str], label: str, jobs: int) -> DiskTable:
    """Each location's `AudioInfo` as a plain tuple, or the reason why it has none."""

    def rows() -> Iterator[Row]:
        with Progress(label, len(locations), "files") as progress:
            for row in _in_threads(locations, jobs) if jobs > 1 else map(_inspect, locations):
                yield row
                progress.advance()

    return DiskTable(rows())


def _inspect(location: str) -> Row:
    try:
        return location, tuple(inspect_audio(location))
    except AudioError as error:
        return location, str(error)


def _in_threads(locations: Collection[str], jobs: int) -> Iterator[Row]:
    # Threads are enough: decoding, hashing and commands all run outside the interpreter lock.
    with ThreadPool(jobs) as pool:
        # `imap` would queue every location at once.
        pending: deque[AsyncResult] = deque()
        for chunk in batched(locations, min(32, 1 + len(locations) // 1000)):
            pending.append(pool.map_async(_inspect, chunk, len(chunk)))
            if len(pending) > _CHUNKS_AHEAD_PER_JOB * jobs:
                yield from pending.popleft().get()
        for result in pending:
            yield from result.get()
