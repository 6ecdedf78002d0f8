"""Audio as the models take it: mono float32 at one sample rate."""

import hashlib
import os
import tempfile
import time
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import soundfile
import soxr

from speechlm.errors import UserError
from speechlm.formats.audio.decoding import Recording, check_range, open_recording
from speechlm.formats.audio.locations import AudioError, AudioSource, files_named, is_command
from speechlm.storage import staged

__all__ = [
    "AudioError",
    "AudioInfo",
    "AudioSource",
    "frame_range",
    "inspect_audio",
    "load_audio",
    "load_audio_file",
    "load_many",
    "load_validated",
    "to_mono_at",
    "write_wav",
]

MAX_CLIP_SECONDS = 4 * 3600
SEGMENT_TOLERANCE_SECONDS = 0.5
"""A segment that ends up to this much after its recording is cut at the real end."""
RETRY_AFTER_SECONDS = 1, 4


class AudioInfo(NamedTuple):
    frames: int
    rate: int
    channels: int
    digest: str = ""
    """Of the decoded samples, so the same in any lossless container."""


def inspect_audio(location: str) -> AudioInfo:
    """Decode a whole recording, which is the only way to know that it is sound."""
    with open_recording(location) as recording:
        content = hashlib.sha256(f"{recording.rate} {recording.channels} ".encode())
        frames = 0
        for block in recording.blocks():
            content.update(block.data)
            frames += len(block)
        return AudioInfo(frames, recording.rate, recording.channels, content.hexdigest()[:16])


def frame_range(source: AudioSource, info: AudioInfo) -> tuple[int, int]:
    """The frames that `source` covers, or an AudioError if it does not fit its recording."""
    seconds = info.frames / info.rate
    end = seconds if source.end is None else source.end
    first = round(min(source.start, seconds) * info.rate)
    last = round(min(end, seconds) * info.rate)
    if first < 0:
        cause = "the segment starts before the recording"
    elif first >= info.frames:
        cause = "the segment starts after the recording ends"
    elif end > seconds + SEGMENT_TOLERANCE_SECONDS:
        cause = f"the segment ends more than {SEGMENT_TOLERANCE_SECONDS} s after the recording"
    elif last <= first:
        cause = (
            "the segment has zero length" if last == first else "the segment ends before it starts"
        )
    elif source.channel is not None and not 0 <= source.channel < info.channels:
        cause = f"the recording has no channel {source.channel}"
    elif last - first > MAX_CLIP_SECONDS * info.rate:
        cause = f"the clip is longer than the limit of {MAX_CLIP_SECONDS // 3600} hours"
    else:
        return first, last
    raise AudioError(
        f"{cause} ({source.start:g} to {end:g} s of {source.location}, which lasts {seconds:g} s)"
    )


def to_mono_at(samples: np.ndarray, rate: int, target_rate: float) -> np.ndarray:
    """Mix (frames,) or (frames, channels) down and resample. Integers are taken as PCM."""
    if np.issubdtype(samples.dtype, np.integer):
        if samples.itemsize > 2 and samples.any() and np.abs(samples).max() <= 1 << 15:
            raise AudioError(
                f"the samples are {samples.dtype} at the scale of 16-bit integers, and would be "
                "taken for silence. Convert them to int16."
            )
        half = 2.0 ** (8 * samples.itemsize - 1)
        samples = samples / half - (samples.dtype.kind == "u")
    block = check_range(samples, "an array").astype(np.float32, copy=False)
    block = block if block.ndim == 2 else block[:, None]
    return _convert(lambda: [block], None, rate, [target_rate])[0]


def _convert(
    blocks: Callable[[], Iterable[np.ndarray]],
    channel: int | None,
    rate: int,
    target_rates: Sequence[float],
) -> list[np.ndarray]:
    """One channel, or the mix, at each rate. Only the results are ever held whole."""
    resamplers = [None if to == rate else soxr.ResampleStream(rate, to, 1) for to in target_rates]
    results = [bytearray() for _ in target_rates]

    def add(mono: np.ndarray, *, last: bool = False) -> None:
        for result, resampler in zip(results, resamplers, strict=True):
            result += (resampler.resample_chunk(mono, last) if resampler else mono).data

    energies, energy_of_mix = np.zeros(1), 0.0
    for block in blocks():
        if channel is None and block.shape[1] > 1:
            mono = block.mean(axis=1)
            energies = energies + np.einsum("fc,fc->c", block, block)
            energy_of_mix += float(mono @ mono)
        else:
            mono = np.ascontiguousarray(block[:, channel or 0])
        add(mono)
    add(np.zeros(0, np.float32), last=True)
    # Channels wired in opposite phase cancel out; then the loudest one is all that is needed.
    if energy_of_mix < 0.05 * energies.max() / len(energies) ** 2:
        results.clear()
        return _convert(blocks, int(energies.argmax()), rate, target_rates)
    return [np.frombuffer(result, np.float32) for result in results]


class Decoded:
    """A recording decoded to a temporary file, where its segments can be read in any order."""

    def __init__(self, recording: Recording) -> None:
        self.rate, self.channels = recording.rate, recording.channels
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        size = sum(self._file.write(block.data) for block in recording.blocks())
        self._file.flush()
        self._info = AudioInfo(size // (4 * self.channels), self.rate, self.channels)

    def load(self, source: AudioSource, rates: Sequence[float]) -> list[np.ndarray]:
        first, last = frame_range(source, self._info)
        width, step = 4 * self.channels, 1 << 18

        def blocks() -> Iterator[np.ndarray]:
            for at in range(first, last, step):
                data = os.pread(self._file.fileno(), width * min(step, last - at), width * at)
                yield np.frombuffer(data, np.float32).reshape(-1, self.channels)

        return _convert(blocks, source.channel, self.rate, rates)


def can_seek_to(recording: Recording, source: AudioSource) -> bool:
    """Where a recording ends, only decoding all of it can tell."""
    frames = recording.seekable_frames
    return source.end is not None and 0 < source.end * recording.rate < frames + 0.5


def load_from_recording(
    recording: Recording, source: AudioSource, rates: Sequence[float]
) -> list[np.ndarray]:
    rate, channels = recording.rate, recording.channels
    if can_seek_to(recording, source):
        frames = frame_range(source, AudioInfo(recording.seekable_frames, rate, channels))
        return _convert(lambda: recording.read(*frames), source.channel, rate, rates)
    first = round(source.start * rate)
    last = first + MAX_CLIP_SECONDS * rate
    if source.end is not None:
        last = min(last, round(source.end * rate))
    has_channel = source.channel is None or 0 <= source.channel < channels

    def blocks() -> Iterator[np.ndarray]:
        done = 0
        for block in recording.blocks():
            if has_channel and done < last and first < done + len(block):
                yield block[max(first - done, 0) : last - done]
            done += len(block)
            if source.end is not None and done > max(source.start, source.end) * rate:
                break
        frame_range(source, AudioInfo(done, rate, channels))

    return _convert(blocks, source.channel, rate, rates)


def load_audio(source: AudioSource, sample_rate: int) -> np.ndarray:
    with open_recording(source.location) as recording:
        return load_from_recording(recording, source, [sample_rate])[0]


def load_audio_file(path: Path | str, sample_rate: int) -> np.ndarray:
    """Load a file. Its name is never taken for a command."""
    with open_recording(str(path), file_only=True) as recording:
        return load_from_recording(recording, AudioSource(str(path)), [sample_rate])[0]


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
            with open_recording(location) as recording:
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


def write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    """Write 16-bit WAV atomically. Samples beyond full scale are clipped."""
    pcm = np.clip(np.round(np.nan_to_num(samples) * 32768.0), -32768, 32767).astype(np.int16)
    with staged(path) as partial, partial.open("wb") as file:
        soundfile.write(file, pcm, rate, format="WAV", subtype="PCM_16")
