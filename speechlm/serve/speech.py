"""Text to speech, in the formats of OpenAI's API."""

import io
import logging
from collections.abc import AsyncIterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic import Base64Bytes, BeforeValidator, Field
from starlette.types import Receive, Scope, Send

from speechlm.errors import UserError
from speechlm.serve.encoding import ENCODINGS, Encoder
from speechlm.serve.events import UNBUFFERED
from speechlm.serve.requests import MAX_INPUT_CHARACTERS, ApiRequest, naming
from speechlm.serve.workers import Workers

if TYPE_CHECKING:
    from speechlm.api.answer import Answer
    from speechlm.api.speaking import Sentence

logger = logging.getLogger(__name__)

STOCK_VOICES = (
    *("alloy", "ash", "ballad", "coral", "echo", "fable", "nova"),
    *("onyx", "sage", "shimmer", "verse", "marin", "cedar"),
)


def _voice_name(voice: Any) -> Any:
    return voice.get("id", voice) if isinstance(voice, dict) else voice


class SpeechRequest(ApiRequest):
    input: str = Field(max_length=MAX_INPUT_CHARACTERS)
    voice: Annotated[str | None, BeforeValidator(_voice_name)] = None
    voice_sample: Base64Bytes | None = None
    response_format: Literal["mp3", "opus", "flac", "wav", "pcm"] = "mp3"
    speed: float = 1
    stream: bool = False
    stream_format: Literal["audio"] = "audio"
    """A client that asks for events could not read anything else."""
    seed: int | None = Field(None, ge=0)


class SpeechStream(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.stream_response(send)
        except UserError as error:
            # Audio has no way to tell of an error. A client sees that the response is unfinished.
            logger.warning(f"speech that had begun was broken off: {error}")


async def speak(workers: Workers, request: SpeechRequest) -> Response:
    sentences: list[Sentence] = []
    encoder, media_type = Encoder(request.response_format), ENCODINGS[request.response_format][0]

    def begin() -> "Answer":
        if request.voice_sample is None:
            speaker = _speaker(request.voice, workers.model.speakers)
            sentences.extend(workers.model.sentences(request.input, speaker, None, request.seed))
        else:
            with workers.uploads() as uploads:
                voice = uploads.as_wav(io.BytesIO(request.voice_sample), "voice_sample")
                sentences.extend(workers.model.sentences(request.input, None, voice, request.seed))
        return sentences[0].begin()

    def encode(sentence: "Sentence", answer: "Answer") -> None:
        encoder.write(*sentence.speech(answer))

    async def pieces() -> AsyncIterator[bytes]:
        for sentence in sentences[1:]:
            yield encoder.new_bytes()
            answer = await workers.begin(sentence.begin)
            await workers.finish(answer, partial(encode, sentence, answer))
        encoder.close()
        yield encoder.new_bytes()

    # Until the first sentence is whole, a refusal can still have its own status.
    first = await workers.begin(begin)
    await workers.finish(first, partial(encode, sentences[0], first))
    response: Response
    if len(sentences) > 1 and encoder.streams:
        response = SpeechStream(pieces(), 200, UNBUFFERED, media_type)
    else:
        async for _ in pieces():
            pass
        response = Response(encoder.whole(), media_type=media_type)
    ignored = request.ignored(
        speed=request.speed != 1,
        stream=request.stream and not encoder.streams,
        voice=request.voice_sample is not None and request.voice,
    )
    return naming(ignored, response)


def _speaker(voice: str | None, speakers: list[str]) -> str | None:
    """Many clients offer only OpenAI's voices, so these stand for the speakers in turn."""
    if voice in speakers or voice not in STOCK_VOICES:
        return voice or None
    return speakers[STOCK_VOICES.index(voice) % len(speakers)] if speakers else None
