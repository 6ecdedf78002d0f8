"""Audio files as the models take them: mono float32 at one sample rate.

`loading` does the same for any value of wav.scp. Stages import this package just to name files,
so numpy and the decoders are imported only by the functions that handle samples.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from speechlm.errors import UserError
from speechlm.formats.audio.headers import DecodingError
from speechlm.storage import staged

if TYPE_CHECKING:
    import numpy as np

    from speechlm.formats.audio.decoding import Recording

MAX_CLIP_SECONDS = 4 * 3600
SEGMENT_TOLERANCE_SECONDS = 0.5
"""A segment that ends up to this much after its recording is cut at the real end."""


class AudioError(UserError):
    """One recording or segment cannot be used."""


class AudioSource(NamedTuple):
    location: str
    """A value of wav.scp."""
    start: float = 0.0
    end: float | None = None
    """In seconds; None is the end of the recording."""
    channel: int | None = None
    """Counted from 0; None mixes them all."""


class AudioInfo(NamedTuple):
    frames: int
    rate: int
    channels: int
    digest: str = ""
    """Of the decoded samples, so the same in any lossless container."""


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


def open_bytes(path: str) -> IO[bytes]:
    try:
        # Opening a named pipe would wait for ever.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise AudioError(f"the audio path is not a regular file ({path})")
        return open(path, "rb", buffering=0)
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise AudioError(f"the audio file does not exist ({path})") from error
    except OSError as error:
        raise AudioError(f"the audio file cannot be read ({path}: {error.strerror})") from error


@contextmanager
def open_recording(
    location: str, opener: Callable[[str], IO[bytes]] = open_bytes
) -> Iterator[Recording]:
    """Without another `opener`, the location is a file's name whatever it looks like."""
    from soundfile import LibsndfileError

    from speechlm.formats.audio.decoding import Recording

    try:
        with ExitStack() as stack:
            yield Recording(location, stack.enter_context(opener(location)), stack)
    except DecodingError as error:
        raise AudioError(str(error)) from error
    except LibsndfileError as error:
        raise AudioError(
            f"the audio file is damaged or cut off ({location}: {error.error_string})"
        ) from error
    except OSError as error:
        # EINVAL is a seek to where a damaged header points. A full disk is no fault of the file.
        if error.errno not in (errno.EIO, errno.ESTALE, errno.EINVAL):
            raise
        raise AudioError(f"the audio file cannot be read ({location}: {error.strerror})") from error


def can_seek_to(recording: Recording, source: AudioSource) -> bool:
    """Where a recording ends, only decoding all of it can tell."""
    frames = recording.seekable_frames
    return source.end is not None and 0 < source.end * recording.rate < frames + 0.5


def load_from_recording(
    recording: Recording, source: AudioSource, rates: Sequence[float]
) -> list[np.ndarray]:
    from speechlm.formats.audio.resampling import mono_at_rates

    rate, channels = recording.rate, recording.channels
    if can_seek_to(recording, source):
        frames = frame_range(source, AudioInfo(recording.seekable_frames, rate, channels))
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
        frame_range(source, AudioInfo(done, rate, channels))

    return mono_at_rates(blocks, source.channel, rate, rates)


def load_audio_file(path: Path | str, sample_rate: int) -> np.ndarray:
    """Load a file. Its name is never taken for a command."""
    with open_recording(str(path)) as recording:
        return load_from_recording(recording, AudioSource(str(path)), [sample_rate])[0]


def to_mono_at(samples: np.ndarray, rate: int, target_rate: float) -> np.ndarray:
    """Mix (frames,) or (frames, channels) down and resample. Integers are taken as PCM."""
    import numpy as np

    from speechlm.formats.audio.decoding import check_range
    from speechlm.formats.audio.resampling import mono_at_rates

    if np.issubdtype(samples.dtype, np.integer):
        if samples.itemsize > 2 and samples.any() and np.abs(samples).max() <= 1 << 15:
            raise AudioError(
                f"the samples are {samples.dtype} at the scale of 16-bit integers, and would be "
                "taken for silence. Convert them to int16."
            )
        half = 2.0 ** (8 * samples.itemsize - 1)
        samples = samples / half - (samples.dtype.kind == "u")
    try:
        block = check_range(samples, "an array").astype(np.float32, copy=False)
    except DecodingError as error:
        raise AudioError(str(error)) from error
    block = block if block.ndim == 2 else block[:, None]
    return mono_at_rates(lambda: [block], None, rate, [target_rate])[0]


def write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    """Write 16-bit WAV atomically. Samples beyond full scale are clipped."""
    import numpy as np
    import soundfile

    pcm = np.clip(np.round(np.nan_to_num(samples) * 32768.0), -32768, 32767).astype(np.int16)
    with staged(path) as partial, partial.open("wb") as file:
        soundfile.write(file, pcm, rate, format="WAV", subtype="PCM_16")
