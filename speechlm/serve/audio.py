"""Audio as it travels: uploads in, and speech out in the formats of OpenAI's API."""

import io
import shutil
import tempfile
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, to_mono_at
from speechlm.formats.decoding import open_recording

# A small upload of compressed silence can decode to gigabytes.
MAX_MINUTES = 60
MAX_SAMPLES = 200_000_000
# Clients assume this rate for headerless PCM, and MP3 and Opus allow only a few.
OPENAI_RATE = 24_000


class Encoding(NamedTuple):
    media_type: str
    format: str
    subtype: str
    rate: int | None = OPENAI_RATE
    """None: the model's own."""


ENCODINGS = {
    "mp3": Encoding("audio/mpeg", "MP3", "MPEG_LAYER_III"),
    "opus": Encoding("audio/ogg", "OGG", "OPUS"),
    "pcm": Encoding("audio/pcm", "RAW", "PCM_16"),
    "wav": Encoding("audio/wav", "WAV", "PCM_16", rate=None),
    "flac": Encoding("audio/flac", "FLAC", "PCM_16", rate=None),
}


def encode(samples: np.ndarray, rate: int, encoding: Encoding) -> bytes:
    wanted_rate, data = encoding.rate or rate, io.BytesIO()
    samples = np.clip(to_mono_at(samples, rate, wanted_rate), -1, 1)
    soundfile.write(data, samples, wanted_rate, encoding.subtype, format=encoding.format)
    return data.getvalue()


def decode(upload: BinaryIO, name: str) -> tuple[np.ndarray, int]:
    """Mono samples and their rate. `name` serves only in messages."""
    with tempfile.NamedTemporaryFile(prefix="speechlm-upload-") as file:
        shutil.copyfileobj(upload, file)
        file.flush()
        try:
            return _read(file.name)
        except AudioError as error:
            raise UserError(str(error).replace(file.name, name)) from None


def _read(path: str) -> tuple[np.ndarray, int]:
    with open_recording(path, file_only=True) as recording:
        rate, blocks, frames = recording.rate, [], 0
        max_frames = min(MAX_MINUTES * 60 * rate, MAX_SAMPLES // recording.channels)
        for block in recording.blocks():
            frames += len(block)
            if frames > max_frames:
                raise AudioError(
                    f"the recording is longer than the limit ({path}; {max_frames / rate / 60:.3g} "
                    "minutes at its rate and channels). Send it in parts."
                )
            blocks.append(block)
    return to_mono_at(np.concatenate(blocks), rate, rate), rate
