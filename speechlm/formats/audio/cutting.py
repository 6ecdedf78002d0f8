"""From a recording's blocks to a clip: the frames of one segment, in mono, at a given rate."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import soxr

from speechlm.formats.audio.decoding import Recording
from speechlm.formats.audio.locations import AudioError, AudioSource

MAX_CLIP_SECONDS = 4 * 3600
SEGMENT_TOLERANCE_SECONDS = 0.5
"""A segment that ends up to this much after its recording is cut at the real end."""

_Store = TypeVar("_Store")


def frame_range(source: AudioSource, frames: int, rate: int, channels: int) -> tuple[int, int]:
    """The frames that `source` covers, or an AudioError if it does not fit its recording."""
    seconds = frames / rate
    end = seconds if source.end is None else source.end
    first = round(min(source.start, seconds) * rate)
    last = round(min(end, seconds) * rate)
    if first < 0:
        cause = "the segment starts before the recording"
    elif first >= frames:
        cause = "the segment starts after the recording ends"
    elif end > seconds + SEGMENT_TOLERANCE_SECONDS:
        cause = f"the segment ends more than {SEGMENT_TOLERANCE_SECONDS} s after the recording"
    elif last <= first:
        cause = (
            "the segment has zero length" if last == first else "the segment ends before it starts"
        )
    elif source.channel is not None and not 0 <= source.channel < channels:
        cause = f"the recording has no channel {source.channel}"
    elif last - first > MAX_CLIP_SECONDS * rate:
        cause = f"the clip is longer than the limit of {MAX_CLIP_SECONDS // 3600} hours"
    else:
        return first, last
    raise AudioError(
        f"{cause} ({source.start:g} to {end:g} s of {source.location}, which lasts {seconds:g} s)"
    )


def can_seek_to(recording: Recording, source: AudioSource) -> bool:
    """Where a recording ends, only decoding all of it can tell."""
    frames = recording.seekable_frames
    return source.end is not None and 0 < source.end * recording.rate < frames + 0.5


def load_from_recording(
    recording: Recording, source: AudioSource, rates: Sequence[float]
) -> list[np.ndarray]:
    rate, channels = recording.rate, recording.channels
    if can_seek_to(recording, source):
        frames = frame_range(source, recording.seekable_frames, rate, channels)
        return mono_at_rates(lambda: recording.read(*frames), source.channel, rate, rates)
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
        frame_range(source, done, rate, channels)

    return mono_at_rates(blocks, source.channel, rate, rates)


class Decoded:
    """A recording decoded to a temporary file, where its segments can be read in any order."""

    def __init__(self, recording: Recording) -> None:
        self.rate, self.channels = recording.rate, recording.channels
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        size = sum(self._file.write(block.data) for block in recording.blocks())
        self._file.flush()
        self._frames = size // (4 * self.channels)

    def load(self, source: AudioSource, rates: Sequence[float]) -> list[np.ndarray]:
        first, last = frame_range(source, self._frames, self.rate, self.channels)
        width, step = 4 * self.channels, 1 << 18

        def blocks() -> Iterator[np.ndarray]:
            for at in range(first, last, step):
                data = os.pread(self._file.fileno(), width * min(step, last - at), width * at)
                yield np.frombuffer(data, np.float32).reshape(-1, self.channels)

        return mono_at_rates(blocks, source.channel, self.rate, rates)


def mono_at_rates(
    blocks: Callable[[], Iterable[np.ndarray]],
    channel: int | None,
    rate: int,
    target_rates: Sequence[float],
) -> list[np.ndarray]:
    """One channel, or the mix, at each rate. Only the results are ever held whole."""
    results = mixed_down(blocks, channel, rate, target_rates, bytearray)
    return [np.frombuffer(result, np.float32) for result in results]


def mixed_down(
    blocks: Callable[[], Iterable[np.ndarray]],
    channel: int | None,
    rate: int,
    target_rates: Sequence[float],
    new_store: Callable[[], _Store],
) -> list[_Store]:
    """`mono_at_rates`, into anything that has a bytearray's `extend`."""
    resamplers = [None if to == rate else soxr.ResampleStream(rate, to, 1) for to in target_rates]
    results: list[Any] = [new_store() for _ in target_rates]

    def add(mono: np.ndarray, *, last: bool = False) -> None:
        for result, resampler in zip(results, resamplers, strict=True):
            result.extend((resampler.resample_chunk(mono, last) if resampler else mono).data)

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
        return mixed_down(blocks, int(energies.argmax()), rate, target_rates, new_store)
    return results
