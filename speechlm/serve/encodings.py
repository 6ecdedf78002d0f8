"""Speech in the formats of OpenAI's API."""

import io
from typing import NamedTuple

import numpy as np
import soundfile

from speechlm.formats.audio import to_mono_at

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
    # Resampling refuses samples far out of range, and overshoots at full scale.
    samples = np.clip(to_mono_at(np.clip(samples, -1, 1), rate, wanted_rate), -1, 1)
    soundfile.write(data, samples, wanted_rate, encoding.subtype, format=encoding.format)
    return data.getvalue()
