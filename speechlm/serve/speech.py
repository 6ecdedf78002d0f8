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
from speechlm.formats.audio.encoding import ENCODINGS, Encoder
from speechlm.serve.events import UNBUFFERED
from speechlm.serve.requests import MAX_INPUT_CHARACTERS, ApiRequest, naming
from speechlm.serve.workers import Workers

if TYPE_CHECKING:
    from speechlm.api.sentence import Piece, Sentence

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
    encoder, media_type = Encoder(request.response_format), ENCODINGS[request.response_format][0]
    sentences = await workers.in_thread(partial(_sentences, workers, request))
    if not encoder.streams:
        sentences = [one._replace(cuts=()) for one in sentences]
    rest = _encoded(workers, sentences, encoder)
    first = await anext(rest)  # Until then, a refusal can still have its own status.

    async def whole() -> AsyncIterator[bytes]:
        yield first
        async for data in rest:
            yield data

    response: Response
    if encoder.streams and (len(sentences) > 1 or sentences[0].cuts):
        response = SpeechStream(whole(), 200, UNBUFFERED, media_type)
    else:
        async for _ in rest:
            pass
        response = Response(encoder.whole(), media_type=media_type)
    ignored = request.ignored(
        speed=request.speed != 1,
        stream=request.stream and not encoder.streams,
        voice=request.voice_sample is not None and request.voice,
    )
    return naming(ignored, response)


def _sentences(workers: Workers, request: SpeechRequest) -> "list[Sentence]":
    if request.voice_sample is None:
        speaker = _speaker(request.voice, workers.model.speakers)
        return workers.model.sentences(request.input, speaker, None, request.seed)
    with workers.uploads() as uploads:
        voice = uploads.as_wav(io.BytesIO(request.voice_sample), "voice_sample")
        return workers.model.sentences(request.input, None, voice, request.seed)


async def _encoded(
    workers: Workers, sentences: "list[Sentence]", encoder: Encoder
) -> AsyncIterator[bytes]:
    def encode(piece: "Piece") -> None:
        encoder.write(*piece.read())

    for sentence in sentences:
        speaking = await workers.begin(sentence.begin)
        try:
            for piece in speaking.pieces:
                await workers.finish(piece, partial(encode, piece))
                yield encoder.new_bytes()
        finally:
            speaking.future.cancel()
    encoder.close()
    yield encoder.new_bytes()


def _speaker(voice: str | None, speakers: list[str]) -> str | None:
    """Many clients offer only OpenAI's voices, so these stand for the speakers in turn."""
    if voice in speakers or voice not in STOCK_VOICES:
        return voice or None
    return speakers[STOCK_VOICES.index(voice) % len(speakers)] if speakers else None
