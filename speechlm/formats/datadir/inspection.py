"""Decoding any number of recordings, several at once."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path

from speechlm.formats.audio import AudioError
from speechlm.formats.audio.loading import inspect_audio
from speechlm.formats.audio.locations import started_from
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.spool import Row, batched
from speechlm.progress import Progress

_CHUNKS_AHEAD_PER_JOB = 16


def inspect_all(locations: Collection[str], label: str, jobs: int, root: Path | None) -> DiskTable:
    """Each location's `AudioInfo`, or the reason why it has none."""

    def inspect(location: str) -> Row:
        try:
            return location, inspect_audio(started_from(root, location))
        except AudioError as error:
            return location, str(error)

    def rows() -> Iterator[Row]:
        found = _in_threads(inspect, locations, jobs) if jobs > 1 else map(inspect, locations)
        with Progress(label, len(locations), "files") as progress:
            for row in found:
                yield row
                progress.advance()

    return DiskTable(rows())


def _in_threads(
    inspect: Callable[[str], Row], locations: Collection[str], jobs: int
) -> Iterator[Row]:
    # Threads are enough: decoding, hashing and commands all run outside the interpreter lock.
    with ThreadPool(jobs) as pool:
        # `imap` would queue every location at once.
        pending: deque[AsyncResult] = deque()
        for chunk in batched(locations, min(32, 1 + len(locations) // 1000)):
            pending.append(pool.map_async(inspect, chunk, len(chunk)))
            if len(pending) > _CHUNKS_AHEAD_PER_JOB * jobs:
                yield from pending.popleft().get()
        for result in pending:
            yield from result.get()
