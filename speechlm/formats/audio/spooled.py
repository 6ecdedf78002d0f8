"""A recording of any length, read a part at a time."""

import os
import tempfile
import weakref

import numpy as np

from speechlm.formats.audio.cutting import mixed_down
from speechlm.formats.audio.decoding import Recording

IN_MEMORY_BYTES = 4 << 20


class SpooledSamples:
    """Mono float32 samples, which are sliced like an array. A long recording lies on disk."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def extend(self, data: memoryview) -> None:
        self._file.write(data)

    def __len__(self) -> int:
        return self._file.seek(0, os.SEEK_END) // 4

    def __getitem__(self, part: slice) -> np.ndarray:
        first, last, _ = part.indices(len(self))
        samples = np.empty(max(0, last - first), np.float32)
        self._file.seek(4 * first)
        self._file.readinto(samples.data)
        return samples


Samples = np.ndarray | SpooledSamples


def spooled(recording: Recording, sample_rate: int) -> SpooledSamples:
    return mixed_down(recording.blocks, None, recording.rate, [sample_rate], SpooledSamples)[0]
