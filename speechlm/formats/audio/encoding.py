"""Speech as a file in one of OpenAI's formats, whose start can be sent before its end is made."""

import io
import weakref
from pathlib import Path

import numpy as np
import soundfile
import soxr

from speechlm.errors import UserError
from speechlm.formats.audio import write_wav
from speechlm.formats.listing import AUDIO_SUFFIXES
from speechlm.storage import staged

# Clients assume this rate for headerless PCM, and MP3 and Opus allow only a few.
OPENAI_RATE = 24_000
# The media type, libsndfile's format and subtype, and the rate if it is not the model's own.
ENCODINGS = {
    "mp3": ("audio/mpeg", "MP3", "MPEG_LAYER_III", OPENAI_RATE),
    "opus": ("audio/ogg", "OGG", "OPUS", OPENAI_RATE),
    "pcm": ("audio/pcm", "RAW", "PCM_16", OPENAI_RATE),
    "wav": ("audio/wav", "WAV", "PCM_16", None),
    "flac": ("audio/flac", "FLAC", "PCM_16", None),
}
_BY_SUFFIX = {".wav": "wav", ".flac": "flac", ".mp3": "mp3", ".opus": "opus", ".ogg": "opus"}
_UNKNOWN_SIZE = b"\xff" * 4


class Encoder:
    def __init__(self, encoding: str) -> None:
        self.streams = encoding != "flac"
        """Many programs cannot read a FLAC that does not state its length."""
        self._encoding, self._data, self._sent = encoding, io.BytesIO(), 0
        self._file: soundfile.SoundFile | None = None
        self._resampler: soxr.ResampleStream | None = None

    def write(self, samples: np.ndarray, rate: int) -> None:
        _, kind, subtype, fixed_rate = ENCODINGS[self._encoding]
        wanted = fixed_rate or rate
        if self._file is None:
            self._file = soundfile.SoundFile(self._data, "w", wanted, 1, subtype, format=kind)
            weakref.finalize(self, self._file.close)  # If it is dropped: while it can still write.
            # One for all pieces, or each seam would click.
            self._resampler = soxr.ResampleStream(rate, wanted, 1) if rate != wanted else None
        self._write(np.clip(samples, -1, 1))

    def close(self) -> None:
        self._write(np.zeros(0, np.float32), last=True).close()

    def _write(self, samples: np.ndarray, last: bool = False) -> soundfile.SoundFile:
        assert self._file is not None
        if self._resampler:
            samples = self._resampler.resample_chunk(samples.astype(np.float32), last)
        self._file.write(np.clip(samples, -1, 1))  # Resampling overshoots at full scale.
        return self._file

    def whole(self) -> bytes:
        return self._data.getvalue()

    def new_bytes(self) -> bytes:
        new = self.whole()[self._sent :]
        if self._encoding == "wav" and not self._sent:
            new = new[:4] + _UNKNOWN_SIZE + new[8:40] + _UNKNOWN_SIZE + new[44:]
        self._sent += len(new)
        return new


def encoding_of(path: Path) -> str:
    """WAV, unless the name says otherwise."""
    suffix = path.suffix.lower()
    if suffix in AUDIO_SUFFIXES and suffix not in _BY_SUFFIX:
        raise UserError(f"{path}: that format is not written. Use one of {', '.join(_BY_SUFFIX)}.")
    return _BY_SUFFIX.get(suffix, "wav")


def write_audio(path: Path, samples: np.ndarray, rate: int) -> None:
    """Atomically, in the format that its name gives."""
    if (encoding := encoding_of(path)) == "wav":
        write_wav(path, samples, rate)
        return
    encoder = Encoder(encoding)
    encoder.write(samples, rate)
    encoder.close()
    with staged(path) as partial:
        partial.write_bytes(encoder.whole())
