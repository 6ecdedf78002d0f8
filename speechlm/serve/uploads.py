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
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import soundfile

from speechlm.errors import UserError
from speechlm.formats.audio.decoding import open_recording

MAX_SECONDS = 3600
MAX_SAMPLES = MAX_SECONDS * 48_000 * 2
MAX_MEMORY_BYTES = 1 << 29
MAX_CPU_SECONDS = 300
_TOO_COSTLY = "the file is damaged, or takes too much memory or time to decode ({})."


class UploadDecoder:
    """For one caller at a time. The process starts on first use, and again if it has died."""

    _process: "subprocess.Popen[str] | None" = None

    @contextmanager
    def as_wav(self, upload: BinaryIO, name: str) -> Iterator[tuple[str, float]]:
        """A plain WAV's path, and its seconds. Messages call the file `name`, as the client did."""
        with tempfile.TemporaryDirectory(prefix="speechlm-upload-") as folder:
            source, target = f"{folder}/sent", f"{folder}/decoded"
            with open(source, "wb") as file:
                shutil.copyfileobj(upload, file)
            try:
                yield target, self._decode(source, target)
            except UserError as error:
                raise UserError(str(error).replace(source, name).replace(target, name)) from None

    def _decode(self, source: str, target: str) -> float:
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                cwd=Path(__file__).parents[2],  # `-m` would import from the user's folder.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Each thread reserves memory.
                start_new_session=True,  # Ctrl-C is for the server; this ends with its input.
            )
            weakref.finalize(self, _end, self._process)
        assert self._process.stdout is not None
        print(json.dumps([source, target]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            if self._process.wait() >= 0:
                raise RuntimeError("the process that decodes uploads failed")
            raise UserError(_TOO_COSTLY.format(source))
        if isinstance(answer := json.loads(line), str):
            raise UserError(answer)
        return float(answer)


def _end(process: "subprocess.Popen[str]") -> None:
    with process:
        process.kill()


def _write_wav(source: str, target: str) -> float:
    with open_recording(source) as recording, open(target, "wb") as file:
        rate, frames = recording.rate, 0
        max_frames = min(MAX_SECONDS * rate, MAX_SAMPLES // recording.channels)
        with soundfile.SoundFile(file, "w", rate, recording.channels, "FLOAT", format="WAV") as wav:
            for block in recording.blocks():
                if (frames := frames + len(block)) > max_frames:
                    raise UserError(
                        f"the recording is longer than the limit ({source}; "
                        f"{max_frames / rate / 60:.3g} minutes at its rate and channels). "
                        "Send it in parts."
                    )
                wav.write(block)
    return frames / rate


def _answer_requests() -> None:
    """Each line names a source and a target, and gets the seconds or the reason for a refusal."""
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    for line in sys.stdin:
        source, target = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)  # Its signal ends the process.
        try:
            answer: float | str = _write_wav(source, target)
        except UserError as error:
            answer = str(error)
        except MemoryError:
            answer = _TOO_COSTLY.format(source)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _answer_requests()
