"""A text that is being written, as server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

from fastapi.responses import StreamingResponse
from rapidfuzz.distance import Prefix
from starlette.types import Receive, Scope, Send

from speechlm.errors import UserError
from speechlm.serve.refusals import error_body

if TYPE_CHECKING:
    from speechlm.api.answer import Answer
    from speechlm.api.transcription import Transcription

Event = dict[str, Any] | str
# The second keeps nginx from holding a stream back.
UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


class Growth:
    """Call it from any thread when the text has grown."""

    def __init__(self) -> None:
        self._has_grown, self._loop = asyncio.Event(), asyncio.get_running_loop()

    def __call__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._has_grown.set)

    async def deltas(
        self, answer: "Answer | Transcription", whole: Callable[[], object]
    ) -> AsyncIterator[str]:
        sent, is_done = "", False
        answer.future.add_done_callback(self)
        while not is_done:
            await self._has_grown.wait()
            self._has_grown.clear()
            # A tokenizer may take a last space back.
            text = (
                str(whole()) if (is_done := answer.future.done()) else answer.text_so_far().rstrip()
            )
            if delta := text[Prefix.similarity(sent, text) :]:
                yield delta
                sent = text


class EventStream(StreamingResponse):
    """It ends with an error if `events` raises one, and drops the answer if its client goes."""

    def __init__(self, answer: "Answer | Transcription", events: AsyncIterator[Event]) -> None:
        super().__init__(_lines(events), 200, UNBUFFERED, "text/event-stream")
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.stream_response(send)
        finally:
            self._answer.future.cancel()


async def _lines(events: AsyncIterator[Event]) -> AsyncIterator[str]:
    try:
        async for event in events:
            yield _line(event)
    except UserError as error:
        yield _line(error_body(400, str(error)))


def _line(event: Event) -> str:
    return f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n"
