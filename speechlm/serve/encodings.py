"""Speech in the formats of OpenAI's API."""

import io

import numpy as np
import soundfile
from fastapi import Response

from speechlm.formats.audio import to_mono_at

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


def audio_response(samples: np.ndarray, rate: int, encoding: str) -> Response:
    media_type, file_format, subtype, fixed_rate = ENCODINGS[encoding]
    wanted_rate, data = fixed_rate or rate, io.BytesIO()
    # Resampling refuses samples far out of range, and overshoots at full scale.
    samples = np.clip(to_mono_at(np.clip(samples, -1, 1), rate, wanted_rate), -1, 1)
    soundfile.write(data, samples, wanted_rate, subtype, format=file_format)
    return Response(data.getvalue(), media_type=media_type)
