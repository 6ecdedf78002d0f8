"""Text to speech, in the formats of OpenAI's API."""

import io
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import soundfile
from fastapi import Response
from pydantic import BeforeValidator, Field

from speechlm.formats.audio import to_mono_at
from speechlm.serve.requests import MAX_INPUT_CHARACTERS, ApiRequest, naming
from speechlm.serve.workers import Workers

STOCK_VOICES = (
    *("alloy", "ash", "ballad", "coral", "echo", "fable", "nova"),
    *("onyx", "sage", "shimmer", "verse", "marin", "cedar"),
)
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


def _voice_name(voice: Any) -> Any:
    return voice.get("id", voice) if isinstance(voice, dict) else voice


class SpeechRequest(ApiRequest):
    input: str = Field(max_length=MAX_INPUT_CHARACTERS)
    voice: Annotated[str | None, BeforeValidator(_voice_name)] = None
    response_format: Literal["mp3", "opus", "flac", "wav", "pcm"] = "mp3"
    speed: float = 1
    stream: bool = False
    stream_format: Literal["audio"] = "audio"
    """A client that asks for events could not read anything else."""
    seed: int | None = Field(None, ge=0)


async def speak(workers: Workers, request: SpeechRequest) -> Response:
    speaker = _speaker(request.voice, workers.model.speakers)
    begin = partial(workers.model.begin_speech, request.input, speaker, None, request.seed)
    answer = await workers.begin(begin)

    def encode() -> Response:
        speech: Any = answer.whole()
        return _audio_response(speech.samples, speech.sample_rate, request.response_format)

    ignored = request.ignored(speed=request.speed != 1, stream=request.stream)
    return naming(ignored, await workers.finish(answer, encode))


def _speaker(voice: str | None, speakers: list[str]) -> str | None:
    """Many clients offer only OpenAI's voices, so these stand for the speakers in turn."""
    if voice in speakers or voice not in STOCK_VOICES:
        return voice or None
    return speakers[STOCK_VOICES.index(voice) % len(speakers)] if speakers else None


def _audio_response(samples: np.ndarray, rate: int, encoding: str) -> Response:
    media_type, file_format, subtype, fixed_rate = ENCODINGS[encoding]
    wanted_rate, data = fixed_rate or rate, io.BytesIO()
    # Resampling refuses samples far out of range, and overshoots at full scale.
    samples = np.clip(to_mono_at(np.clip(samples, -1, 1), rate, wanted_rate), -1, 1)
    soundfile.write(data, samples, wanted_rate, subtype, format=file_format)
    return Response(data.getvalue(), media_type=media_type)
