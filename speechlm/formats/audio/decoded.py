"""Cutting many segments from a recording that cannot be read in parts."""

import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from speechlm.formats.audio import AudioInfo, AudioSource, frame_range
from speechlm.formats.audio.decoding import Recording
from speechlm.formats.audio.resampling import mono_at_rates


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

        return mono_at_rates(blocks, source.channel, self.rate, rates)
