"""Uploads, decoded in a process of their own whose memory and time are limited.

A few kilobytes can hold hours of silence, or an MP4 index for which FFmpeg takes gigabytes.
"""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from typing import BinaryIO

import soundfile

from speechlm.errors import UserError
from speechlm.formats.audio.decoding import open_recording

MAX_MINUTES = 60
# With more samples a second than this, the limit on length is lower in proportion.
USUAL_SAMPLES = 48_000 * 2
MAX_MEMORY_BYTES = 1 << 29
CPU_SECONDS_A_MINUTE = 5
LARGEST_WAV_BYTES = 2_000_000_000
_TOO_COSTLY = "the file is damaged, or takes too much memory or time to decode ({})."


class UploadDecoder:
    """For one caller at a time. The process starts on first use, and again if it has died."""

    def __init__(self, max_minutes: int = MAX_MINUTES) -> None:
        self._max_minutes = max_minutes
        self._process: subprocess.Popen[str] | None = None

    def decode(self, source: str, target: str, share: float) -> tuple[float, float]:
        """Given the share of the limit on length that is left, its seconds and its own share."""
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(self._max_minutes)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                cwd=Path(__file__).parents[2],  # `-m` would import from the user's folder.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Each thread reserves memory.
                start_new_session=True,  # Ctrl-C is for the server; this ends with its input.
            )
            weakref.finalize(self, _end, self._process)
        assert self._process.stdout is not None
        print(json.dumps([source, target, share]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            if self._process.wait() >= 0:
                raise RuntimeError("the process that decodes uploads failed")
            raise UserError(_TOO_COSTLY.format(source))
        if isinstance(answer := json.loads(line), str):
            raise UserError(answer)
        return answer[0], answer[1]


class Uploads:
    """Those of one request, which share the limit on length. They go when the context ends."""

    def __init__(self, decoder: UploadDecoder) -> None:
        self._decoder, self._share_left, self.seconds = decoder, 1.0, 0.0
        self._folder = tempfile.TemporaryDirectory(prefix="speechlm-upload-")
        self._names: dict[str, str] = {}

    def __enter__(self) -> "Uploads":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._folder.cleanup()
        if isinstance(error, UserError):
            message = str(error)
            for path, name in self._names.items():
                message = message.replace(path, name)
            raise UserError(message) from None

    def as_wav(self, upload: BinaryIO, name: str) -> str:
        """A plain WAV's path. Messages call the file `name`, as the client did."""
        source, target = (
            f"{self._folder.name}/{len(self._names)}.{end}" for end in ("sent", "wav")
        )
        self._names |= {source: name, target: name}
        with open(source, "wb") as file:
            shutil.copyfileobj(upload, file)
        seconds, share = self._decoder.decode(source, target, self._share_left)
        self.seconds += seconds
        self._share_left -= share
        return target


def _end(process: "subprocess.Popen[str]") -> None:
    with process:
        process.kill()


def _write_wav(source: str, target: str, share: float, minutes: int) -> tuple[float, float]:
    with open_recording(source) as recording, open(target, "wb") as file:
        rate, frames = recording.rate, 0
        max_frames = 60 * minutes * min(rate, USUAL_SAMPLES // recording.channels)
        # Reading RF64 costs a search of all its bytes for a file that was joined to it.
        form = "WAV" if 4 * max_frames * recording.channels < LARGEST_WAV_BYTES else "RF64"
        with soundfile.SoundFile(file, "w", rate, recording.channels, "FLOAT", format=form) as wav:
            for block in recording.blocks():
                if (frames := frames + len(block)) > share * max_frames:
                    raise UserError(
                        f"the recording is longer than the limit ({source}; "
                        f"{max_frames / rate / 60:.3g} minutes at its rate and channels, for all "
                        "of a request). Send it in parts, or start the server with a higher "
                        "--max-minutes."
                    )
                wav.write(block)
    return frames / rate, frames / max_frames


def _answer_requests(minutes: int) -> None:
    """Each line has the arguments of `decode`, and gets its result or the reason for a refusal."""
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    for line in sys.stdin:
        source, target, share = json.loads(line)
        # Its signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_A_MINUTE * minutes)
        try:
            answer: object = _write_wav(source, target, share, minutes)
        except UserError as error:
            answer = str(error)
        except MemoryError:
            answer = _TOO_COSTLY.format(source)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _answer_requests(int(sys.argv[1]))
