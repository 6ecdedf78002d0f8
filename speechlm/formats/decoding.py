"""Turning a wav.scp value into blocks of samples, or into the reason why it has none."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

import numpy as np
import soundfile

from speechlm.formats.audio_headers import is_cut_off, mp3_states_its_length, with_open_length
from speechlm.formats.commands import run_command
from speechlm.formats.kaldi_ark import read_embedded_audio
from speechlm.formats.locations import AudioError, is_command, is_mixture, is_url, split_archive

MAX_RECORDING_SECONDS = 48 * 3600
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1_000, 768_000

_BLOCK_VALUES = 1 << 20
_UNKNOWN_FRAMES_FROM = 1 << 62


class _Stream(soundfile.SoundFile):
    # soundfile otherwise seeks after every read, which garbles MP3 and fails on streamed FLAC.
    def seekable(self) -> bool:
        return False

    def flush(self) -> None:
        """soundfile calls it on closing, which would sync a file that was only read."""


class Recording:
    """An open recording. Samples are float32, (frames, channels)."""

    def __init__(self, location: str, file: IO[bytes], stack: ExitStack) -> None:
        self.location = location
        if file.seek(0, os.SEEK_END) == 0:
            raise AudioError(f"the audio file is empty ({location})")
        self._cut_off, self._was_read = is_cut_off(file), False
        exact_mp3 = mp3_states_its_length(file)
        file = with_open_length(file)
        file.seek(0)
        try:
            # libsndfile closes a descriptor that it cannot read, so it gets one of its own.
            handle = file if isinstance(file, io.BytesIO) else os.dup(file.fileno())
            self._sound = stack.enter_context(_Stream(handle))
        except soundfile.LibsndfileError as error:
            file.seek(0)
            raise self._unreadable(file.read(1024)) from error
        self.rate: int = self._sound.samplerate
        self.channels: int = self._sound.channels
        if not MIN_SAMPLE_RATE <= self.rate <= MAX_SAMPLE_RATE:
            raise AudioError(
                f"the sample rate is outside the limits ({location}: {self.rate} Hz; "
                f"{MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} are read)"
            )
        exact = self._sound.frames < _UNKNOWN_FRAMES_FROM and (
            self._sound.format != "MP3" or exact_mp3
        )
        self.frames: int | None = self._sound.frames if exact else None
        """None if only decoding all of it can tell."""
        if self.frames == 0:
            raise AudioError(f"the audio file has a header but no samples ({location})")
        if self._cut_off:
            raise AudioError(f"the audio file is cut off ({location})")

    def _unreadable(self, head: bytes) -> AudioError:
        if head.startswith(b"NIST_1A") and b"shorten" in head:
            return AudioError(
                f"the SPHERE file is compressed with shorten ({self.location}; "
                "write `sph2pipe -f wav FILE |` in wav.scp)"
            )
        if self._cut_off:
            return AudioError(f"the audio file is cut off ({self.location})")
        return AudioError(
            f"the file is not audio in a known format ({self.location}; "
            "WAV, FLAC, MP3, Ogg, Opus and SPHERE are read)"
        )

    @property
    def seeks_exactly(self) -> bool:
        return self.frames is not None and self._sound.subtype.startswith(
            ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")
        )

    def read(self, first: int, last: int) -> np.ndarray:
        """Frames `first` to `last` of a recording that seeks exactly."""
        if first or self._was_read:  # In FLAC even a seek to the start decodes a block.
            self._sound.seek(first)
        samples = self._read(last - first)
        if len(samples) < last - first:
            raise AudioError(f"the audio file is cut off ({self.location})")
        return samples

    def blocks(self) -> Iterator[np.ndarray]:
        """Decode from start to end, in bounded memory."""
        size = min(_BLOCK_VALUES // self.channels, self.frames or _BLOCK_VALUES)
        done = 0
        while done != self.frames and len(block := self._read(size)):
            done += len(block)
            if max(done, self.frames or 0) > MAX_RECORDING_SECONDS * self.rate:
                raise AudioError(
                    f"the recording is longer than the limit ({self.location}; "
                    f"{MAX_RECORDING_SECONDS // 3600} hours)"
                )
            yield block
        if done == 0:
            raise AudioError(f"the audio file has a header but no samples ({self.location})")
        # Encoders of lossy formats count their padding in different ways.
        slack = 0 if self.seeks_exactly else self.rate // 10
        if self.frames is not None and done < self.frames - slack:
            raise AudioError(f"the audio file is cut off ({self.location})")

    def _read(self, frames: int) -> np.ndarray:
        self._was_read = True
        samples: np.ndarray = self._sound.read(frames, dtype="float32", always_2d=True)
        if not np.isfinite(samples).all():
            raise AudioError(f"the audio holds NaN or infinite samples ({self.location})")
        return samples


@contextmanager
def open_recording(location: str, *, file_only: bool = False) -> Iterator[Recording]:
    """With `file_only`, the location is a file's name whatever it looks like."""
    try:
        with ExitStack() as stack:
            file = _open_file(location) if file_only else _open_location(location)
            yield Recording(location, stack.enter_context(file), stack)
    except soundfile.LibsndfileError as error:
        raise AudioError(
            f"the audio file is damaged or cut off ({location}: {error.error_string})"
        ) from error


def _open_location(location: str) -> IO[bytes]:
    if not location:
        raise AudioError("the id is followed by no audio file")
    if is_command(location):
        return run_command(location)
    if is_url(location):
        raise AudioError(f"the audio is a URL, and none is fetched ({location}; download it first)")
    if is_mixture(location):
        from speechlm.formats.mixing import render  # It opens its tracks through this module.

        return render(location)
    path, offset, size = split_archive(location)
    if offset is None or os.path.exists(location):
        return _open_file(location)
    with _open_file(path) as archive:
        return io.BytesIO(read_embedded_audio(archive, offset, size))


def _open_file(path: str) -> IO[bytes]:
    try:
        # Opening a named pipe would wait for ever.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise AudioError(f"the audio path is not a regular file ({path})")
        return open(path, "rb", buffering=0)
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise AudioError(f"the audio file does not exist ({path})") from error
    except OSError as error:
        raise AudioError(f"the audio file cannot be read ({path}: {error.strerror})") from error
