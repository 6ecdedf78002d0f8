"""A transcript in the forms that OpenAI's client reads."""

import asyncio
import json
import zlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from fastapi.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from rapidfuzz.distance import Prefix
from starlette.types import Receive, Scope, Send

from speechlm.errors import UserError
from speechlm.serve.refusals import error_body

if TYPE_CHECKING:
    from speechlm.api.answer import Answer


def transcript_response(answer: "Answer", form: str, action: str, seconds: float) -> Response:
    text = str(answer.whole())
    if form == "text":
        return PlainTextResponse(f"{text}\n")
    if form == "json":
        return JSONResponse({"text": text})
    details = answer.details()
    segment = {
        "id": 0,
        "seek": 0,
        "start": 0.0,
        "end": seconds,
        "text": text,
        "tokens": details.tokens,
        "temperature": details.temperature,
        "avg_logprob": details.mean_log_prob,
        "compression_ratio": len(text.encode()) / len(zlib.compress(text.encode())),
        "no_speech_prob": details.no_speech,
    }
    # OpenAI gives the language of the text, and Whisper translates into English.
    language = details.language and ("en" if action == "translate" else details.language)
    about = {"task": action, "language": language or "unknown", "duration": seconds}
    return JSONResponse({"text": text, **about, "segments": [segment]})


class TranscriptStream(StreamingResponse):
    """Server-sent events. `has_grown` is set as the answer's text grows."""

    def __init__(self, answer: "Answer", has_grown: asyncio.Event) -> None:
        # The second header keeps nginx from holding the events back.
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        super().__init__(_events(answer, has_grown), 200, headers, "text/event-stream")
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.stream_response(send)
        finally:
            self._answer.future.cancel()


async def _events(answer: "Answer", has_grown: asyncio.Event) -> AsyncIterator[str]:
    loop, sent, is_done = asyncio.get_running_loop(), "", False
    answer.future.add_done_callback(lambda _: loop.call_soon_threadsafe(has_grown.set))
    while not is_done:
        await has_grown.wait()
        has_grown.clear()
        try:
            text = (
                str(answer.whole()) if (is_done := answer.future.done()) else answer.text_so_far()
            )
        except UserError as error:
            yield _event(error_body(400, str(error)))
            return
        if delta := text[Prefix.similarity(sent, text) :]:
            yield _event({"type": "transcript.text.delta", "delta": delta})
            sent = text
    yield _event({"type": "transcript.text.done", "text": text})


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
