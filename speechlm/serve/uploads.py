"""Uploads, decoded in a process of their own whose memory and time are limited.

A few kilobytes can hold hours of silence, or an MP4 index for which FFmpeg takes gigabytes.
That process also finds their speech and features, which here would fight the steps for the GIL.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import soundfile

from speechlm.errors import UserError
from speechlm.formats.audio.cutting import mixed_down
from speechlm.formats.audio.decoding import Recording, open_recording
from speechlm.formats.audio.spooled import SpooledSamples

MAX_MINUTES = 60
# With more samples a second than this, the limit on length is lower in proportion.
USUAL_SAMPLES = 48_000 * 2
MAX_MEMORY_BYTES = 1 << 29
CPU_SECONDS_A_MINUTE = 5
LARGEST_WAV_BYTES = 2_000_000_000
# A longer recording is cut into pieces, and each is encoded by itself.
WHOLE_SECONDS = 30
_BLOCK = 1 << 20
_TOO_COSTLY = "the file is damaged, or takes too much memory or time to decode ({})."


class UploadDecoder:
    """For one caller at a time. The process starts on first use, and again if it has died."""

    def __init__(self, max_minutes: int = MAX_MINUTES) -> None:
        self._max_minutes = max_minutes
        self._process: Any = None

    def decode(self, upload: BinaryIO, name: str, share: float, job: tuple) -> tuple:
        """Any samples that the job sends, and what `_decode` returns."""
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(self._max_minutes)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=Path(__file__).parents[2],  # `-m` would import from the user's folder.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Each thread reserves memory.
                start_new_session=True,  # Ctrl-C is for the server; this ends with its input.
            )
            weakref.finalize(self, _end, self._process)
        process, samples = self._process, SpooledSamples()
        try:
            while block := upload.read(_BLOCK):
                pickle.dump(block, process.stdin)
            _send((name, share, job), process.stdin)
            answer = _receive(process.stdout, samples.extend)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            with suppress(BrokenPipeError), process:
                pass  # Closes the pipes, and waits.
            if process.returncode >= 0:
                raise RuntimeError("the process that decodes uploads failed") from None
            answer = _TOO_COSTLY.format(name)
        except BaseException:
            _end(process)  # What is left in the pipes would pass for the next caller's audio.
            raise
        if isinstance(answer, str):
            raise UserError(answer)
        return samples, *answer


class Uploads(ExitStack):
    """Those of one request, which share the limit on length. Messages call a file by its `name`."""

    def __init__(self, decoder: UploadDecoder) -> None:
        super().__init__()
        self._decoder, self._share_left, self.seconds = decoder, 1.0, 0.0

    def heard(self, upload: BinaryIO, name: str, rate: int, tokenizer: Any) -> Any:
        """With its file and name, this is a `Hear`."""
        return self._decode(upload, name, None, rate, tokenizer)

    def as_wav(self, upload: BinaryIO, name: str) -> str:
        """The path of a plain WAV, which goes when the context ends."""
        path = self.enter_context(tempfile.TemporaryDirectory(prefix="speechlm-upload-")) + "/a.wav"

        def hide_path(_kind: object, error: BaseException | None, _traceback: object) -> None:
            if isinstance(error, UserError):
                raise UserError(str(error).replace(path, name)) from None

        self.push(hide_path)
        self._decode(upload, name, path)
        return path

    def _decode(self, upload: BinaryIO, name: str, *job: Any) -> Any:
        *heard, seconds, share = self._decoder.decode(upload, name, self._share_left, job)
        self.seconds += seconds
        self._share_left -= share
        return heard


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def _send(message: object, pipe: Any) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _receive(pipe: Any, write: Callable[[Any], object]) -> Any:
    """A message. The blocks of bytes that come before it are written."""
    while isinstance(message := pickle.load(pipe), bytes):
        write(message)
    return message


def _decode(
    recording: Recording, minutes: int, share: float, path: str | None, *hearing: Any
) -> tuple:
    """Given the share of the limit on length that is left, ends with its seconds and own share."""
    rate, channels, frames = recording.rate, recording.channels, 0
    max_frames = 60 * minutes * min(rate, USUAL_SAMPLES // channels)

    def blocks() -> Iterator[np.ndarray]:
        nonlocal frames
        frames = 0
        for block in recording.blocks():
            if (frames := frames + len(block)) > share * max_frames:
                raise UserError(
                    f"the recording is longer than the limit ({recording.location}; "
                    f"{max_frames / rate / 60:.3g} minutes at its rate and channels, for all "
                    "of a request). Send it in parts, or start the server with a higher "
                    "--max-minutes."
                )
            yield block

    if path is None:
        return *_hear(blocks, rate, *hearing), frames / rate, frames / max_frames
    # Reading RF64 costs a search of all its bytes for a file that was joined to it.
    form = "WAV" if 4 * max_frames * channels < LARGEST_WAV_BYTES else "RF64"
    with (
        open(path, "wb") as file,
        soundfile.SoundFile(file, "w", rate, channels, "FLOAT", format=form) as wav,
    ):
        for block in blocks():
            wav.write(block)
    return frames / rate, frames / max_frames


def _hear(blocks: Callable[[], Iterator[np.ndarray]], own: int, rate: int, tokenizer: Any) -> tuple:
    """Sends the samples. Returns their activity, and a short recording's tokens."""
    from speechlm.formats.audio.activity import voice_activity  # SciPy is slow to import.

    [samples] = mixed_down(blocks, None, own, [rate], SpooledSamples)
    if not len(samples):
        raise UserError(f"the recording is shorter than one sample at {rate} Hz.")
    is_whole = tokenizer is not None and len(samples) <= WHOLE_SECONDS * rate
    found = voice_activity(samples, rate), tokenizer.encode(samples[:]) if is_whole else None
    for start in range(0, len(samples), _BLOCK):
        pickle.dump(samples[start : start + _BLOCK].tobytes(), sys.stdout.buffer)
    return found


def _answer_request(minutes: int) -> object:
    """With the result of `_decode`, or the reason for a refusal."""
    with tempfile.TemporaryFile() as file:
        name, share, job = _receive(sys.stdin.buffer, file.write)
        file.seek(0)
        # Its signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_A_MINUTE * minutes)
        try:
            with open_recording(name, lambda _: open(file.fileno(), "rb", 0, closefd=False)) as one:
                return _decode(one, minutes, share, *job)
        except UserError as error:
            return str(error)
        except MemoryError:
            return _TOO_COSTLY.format(name)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    with suppress(EOFError):
        while True:
            _send(_answer_request(int(sys.argv[1])), sys.stdout.buffer)
