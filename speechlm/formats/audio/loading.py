"""The samples of what wav.scp names: files, archives, shards, commands and mixtures."""

import base64
import hashlib
import io
import os
import pickle
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import IO, NamedTuple

import numpy as np

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.audio.archives import open_stored
from speechlm.formats.audio.commands import run_command
from speechlm.formats.audio.cutting import Decoded, can_seek_to, load_from_recording
from speechlm.formats.audio.decoding import open_recording
from speechlm.formats.audio.locations import (
    EMBEDDED,
    files_named,
    is_command,
    is_mixture,
    is_url,
    place_in_shard,
    shard_of,
    stream_of,
)
from speechlm.formats.audio.mixing import render
from speechlm.formats.audio.shards import forget_shard, read_from_shard

RETRY_AFTER_SECONDS = 1, 4
AHEAD_BYTES = 4 << 20

Opener = Callable[[str], IO[bytes]]
Item = tuple[str, AudioSource]
Loaded = list[np.ndarray] | AudioError
"""A clip at each rate, or why it has no samples."""


class AudioInfo(NamedTuple):
    frames: int
    rate: int
    channels: int
    digest: str
    """Of the decoded samples, so the same in any lossless container."""


def _open_location(location: str) -> IO[bytes]:
    if not location:
        raise AudioError("the id is followed by no audio file")
    if is_command(location):
        return run_command(location)
    if is_url(location):
        raise AudioError(
            f"the audio is a URL, and none is fetched ({location}; prepare with --fetch-urls)"
        )
    if is_mixture(location):
        return render(location)
    if location.startswith(EMBEDDED):
        try:
            return io.BytesIO(base64.b64decode(location.removeprefix(EMBEDDED)))
        except ValueError:
            raise AudioError("the audio is not base64") from None
    return open_stored(location)


class ReadAhead:
    """Opens locations. Another thread reads and unpacks the next few that lie in shards."""

    def __init__(self) -> None:
        self._pool, self._left = ThreadPoolExecutor(1), deque[str]()
        self._ready: dict[str, bytes] = {}
        self._next: Future[dict[str, bytes]] | None = None

    def expect(self, locations: Sequence[str]) -> None:
        """After those that it has been told of."""
        if locations and shard_of(locations[0]):
            self._left.extend(dict.fromkeys(locations))
            self._next = self._next or self._pool.submit(self._read, self._left)

    def open(self, location: str) -> IO[bytes]:
        if self._next and not self._ready:
            self._ready = self._next.result()
            self._next = self._pool.submit(self._read, self._left) if self._left else None
        if location in self._ready:
            return io.BytesIO(self._ready.pop(location))
        if self._ready and shard_of(location):  # It failed, or came out of turn: give up.
            self._left = deque(maxlen=0)
        return _open_location(location)

    @staticmethod
    def _read(left: deque[str]) -> dict[str, bytes]:
        found, total = dict[str, bytes](), 0
        with suppress(AudioError):
            while left:
                if place := place_in_shard(location := left.popleft()):
                    found[location] = read_from_shard(*place, is_known=bool(found))
                    if (total := total + len(found[location])) >= AHEAD_BYTES and left:
                        return found
        forget_shard()
        return found


def inspect_audio(location: str) -> AudioInfo:
    """Decode a whole recording, which is the only way to know that it is sound."""
    with open_recording(location, _open_location) as recording:
        content = hashlib.sha256(f"{recording.rate} {recording.channels} ".encode())
        frames = 0
        for block in recording.blocks():
            content.update(block.data)
            frames += len(block)
        return AudioInfo(frames, recording.rate, recording.channels, content.hexdigest()[:16])


def load_audio(source: AudioSource, sample_rate: int) -> np.ndarray:
    with open_recording(source.location, _open_location) as recording:
        return load_from_recording(recording, source, [sample_rate])[0]


def _cut(sources: Sequence[AudioSource], rates: Sequence[int], opener: Opener) -> Iterator[Loaded]:
    """The clips of one recording. Just the first, if it is a plain file that seeks exactly."""
    location = sources[0].location
    is_direct = len(sources) == 1
    is_plain = is_direct or (not is_command(location) and files_named(location) == [location])
    try:
        with open_recording(location, opener) as recording:
            is_direct |= is_plain and can_seek_to(recording, sources[0])
            if is_direct:
                yield load_from_recording(recording, sources[0], rates)
                return
            decoded = Decoded(recording)
    except AudioError as error:
        yield from [error] * (1 if is_direct else len(sources))
        return
    for source in sources:
        try:
            yield decoded.load(source, rates)
        except AudioError as error:
            yield error


def _load_as_they_lie(
    items: Sequence[Item], rates: Sequence[int], opener: Opener
) -> Iterator[tuple[int, Loaded]]:
    """With their numbers. No recording is decoded twice, and no shard is read backwards."""
    uncut: dict[str, dict[int, AudioSource]] = defaultdict(dict)
    firsts: dict[str, int] = {}
    order = []
    for number, (_, source) in enumerate(items):
        uncut[source.location][number] = source
        stream = stream_of(source.location)
        order.append(
            (firsts.setdefault(stream, number) if stream else number, source.location, number)
        )
    for _, location, number in sorted(order):
        if number in (own := uncut[location]):
            for clips, done in zip(
                _cut(list(own.values()), rates, opener), list(own), strict=False
            ):
                del own[done]
                yield done, clips


def _load_each(
    items: Sequence[Item], rates: Sequence[int], opener: Opener = _open_location
) -> Iterator[Loaded]:
    """In their order. Clips that are read before their turn wait on disk."""
    waiting: dict[int, int] = {}
    turn = 0
    with tempfile.TemporaryFile() as scratch:
        for number, clips in _load_as_they_lie(items, rates, opener):
            if number != turn:
                waiting[number] = scratch.seek(0, os.SEEK_END)
                pickle.dump(clips, scratch)
                continue
            yield clips
            while (turn := turn + 1) in waiting:
                scratch.seek(waiting.pop(turn))
                yield pickle.load(scratch)
                if not waiting:
                    scratch.truncate(0)


def load_many(
    items: Iterable[Item], sample_rate: int
) -> Iterator[tuple[str, np.ndarray | AudioError]]:
    """Yield each item's samples, or why it has none, in the order given."""
    items = list(items)
    for (key, _), clips in zip(items, _load_each(items, [sample_rate]), strict=True):
        yield key, clips if isinstance(clips, AudioError) else clips[0]


def load_validated(items: Iterable[Item], sample_rate: int) -> Iterator[tuple[str, np.ndarray]]:
    """`load_many` for audio that stage 2 could read: a failure is tried again, and then stops."""
    return ((key, clip) for key, (clip,) in load_validated_at(items, [sample_rate]))


def load_validated_at(
    items: Iterable[Item], rates: Sequence[int], opener: Opener = _open_location
) -> Iterator[tuple[str, list[np.ndarray]]]:
    """`load_validated` at several rates."""
    items = list(items)
    loaded = _load_each(items, rates, opener)
    for number, (key, _) in enumerate(items):
        pauses = list(RETRY_AFTER_SECONDS)
        while isinstance(clips := next(loaded), AudioError):
            if not pauses:
                raise UserError(
                    f"{key} could be read in stage 2, but now {clips}. "
                    "Restore it, and run the same command again."
                ) from clips
            time.sleep(pauses.pop(0))
            forget_shard()
            loaded = _load_each(items[number:], rates)
        yield key, clips
