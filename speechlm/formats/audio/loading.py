"""The samples of what wav.scp names: files, archives, commands and mixtures."""

import hashlib
import io
import os
import tempfile
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.audio.commands import run_command
from speechlm.formats.audio.cutting import Decoded, can_seek_to, load_from_recording
from speechlm.formats.audio.decoding import open_bytes, open_recording
from speechlm.formats.audio.locations import (
    files_named,
    is_command,
    is_mixture,
    is_url,
    split_archive,
)
from speechlm.formats.audio.mixing import render

RETRY_AFTER_SECONDS = 1, 4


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
        raise AudioError(f"the audio is a URL, and none is fetched ({location}; download it first)")
    if is_mixture(location):
        return render(location)
    path, offset, size = split_archive(location)
    if offset is None or os.path.exists(location):
        return open_bytes(location)
    with open_bytes(path) as archive:
        return io.BytesIO(_embedded_audio(archive, offset, size))


def _embedded_audio(file: IO[bytes], offset: int, size: int | None) -> bytes:
    """A file in a Kaldi archive; or, with a `size`, in any archive.

    kaldiio's reader is not used, because it unpickles whatever it finds at the offset.
    """
    length = file.seek(0, os.SEEK_END)
    file.seek(min(offset, length))
    head = file.read(16)
    if size is not None:
        start = offset
    elif head.startswith(b"RIFF"):
        start, size = offset, 8 + int.from_bytes(head[4:8], "little")
    elif head.startswith(b"AUDIO") and len(head) == 16:
        width = head[5]
        start, size = offset + 6 + width, int.from_bytes(head[6 : 6 + width], "little")
    else:
        raise AudioError(
            f"the archive holds no audio at that offset ({file.name}:{offset}; "
            "features, NumPy arrays and pickles are not read)"
        )
    if start + size > length:
        raise AudioError(f"the archive is cut off ({file.name}:{offset})")
    file.seek(start)
    return file.read(size)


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


class _Loader:
    """Loads clips in their order, and decodes no recording twice.

    A plain file that seeks exactly is read in parts. From any other, all the clips still to come
    are cut at once, and wait on disk for their turn.
    """

    def __init__(
        self, sources: Sequence[AudioSource], rates: Sequence[float], scratch: IO[bytes]
    ) -> None:
        self._sources, self._rates, self._scratch = sources, rates, scratch
        self._waiting: dict[int, int | AudioError] = {}
        """For each clip's number, where it is in `scratch`."""
        self._uses: dict[str, list[int]] = {}
        for number, source in enumerate(sources):
            self._uses.setdefault(source.location, []).append(number)

    def load(self, number: int) -> list[np.ndarray]:
        if number not in self._waiting and (clips := self._open(number)):
            return clips
        place = self._waiting.pop(number)
        if isinstance(place, AudioError):
            raise place
        self._scratch.seek(place)
        clips = [np.load(self._scratch) for _ in self._rates]
        if not self._waiting:
            self._scratch.truncate(0)
        return clips

    def forget(self, number: int) -> None:
        """Go back to this clip's recording, which may be readable by now."""
        for use in self._uses[self._sources[number].location]:
            self._waiting.pop(use, None)

    def _open(self, number: int) -> list[np.ndarray] | None:
        source = self._sources[number]
        location, uses = source.location, self._uses[source.location]
        is_plain = not is_command(location) and files_named(location) == [location]
        is_direct = number == uses[-1]
        try:
            with open_recording(location, _open_location) as recording:
                is_direct |= is_plain and can_seek_to(recording, source)
                if is_direct:
                    return load_from_recording(recording, source, self._rates)
                decoded = Decoded(recording)
        except AudioError as error:
            failed = [number] if is_direct else uses[bisect_left(uses, number) :]
            self._waiting.update(dict.fromkeys(failed, error))
            return None
        for use in uses[bisect_left(uses, number) :]:
            try:
                self._waiting[use] = self._scratch.seek(0, os.SEEK_END)
                for clip in decoded.load(self._sources[use], self._rates):
                    np.save(self._scratch, clip)
            except AudioError as error:
                self._waiting[use] = error.with_traceback(None)  # That would keep `decoded`.
        return None


def load_many(
    items: Iterable[tuple[str, AudioSource]], sample_rate: int
) -> Iterator[tuple[str, np.ndarray | AudioError]]:
    """Yield each item's samples, or why it has none, in the order given."""
    items = list(items)
    with tempfile.TemporaryFile() as scratch:
        loader = _Loader([source for _, source in items], [sample_rate], scratch)
        for number, (key, _) in enumerate(items):
            try:
                yield key, loader.load(number)[0]
            except AudioError as error:
                yield key, error


def load_validated(
    items: Iterable[tuple[str, AudioSource]], sample_rate: int
) -> Iterator[tuple[str, np.ndarray]]:
    """`load_many` for audio that stage 2 could read: a failure is tried again, and then stops."""
    return ((key, clip) for key, (clip,) in load_validated_at(items, [sample_rate]))


def load_validated_at(
    items: Iterable[tuple[str, AudioSource]], rates: Sequence[int]
) -> Iterator[tuple[str, list[np.ndarray]]]:
    """`load_validated` at several rates."""
    items = list(items)
    with tempfile.TemporaryFile() as scratch:
        loader = _Loader([source for _, source in items], rates, scratch)
        for number, (key, _) in enumerate(items):
            for pause in (*RETRY_AFTER_SECONDS, None):
                try:
                    clips = loader.load(number)
                    break
                except AudioError as error:
                    if pause is None:
                        raise UserError(
                            f"{key} could be read in stage 2, but now {error}. "
                            "Restore it, and run the same command again."
                        ) from error
                    time.sleep(pause)
                    loader.forget(number)
            yield key, clips
