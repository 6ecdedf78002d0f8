"""OpenAI's chat completions. Audio comes only as bytes: no path or URL of a client's is opened."""

import io
import time
import uuid
from collections.abc import AsyncIterator
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, BeforeValidator, Field, field_validator

from speechlm.serve.events import Event, EventStream, Growth
from speechlm.serve.requests import ApiRequest, naming
from speechlm.serve.uploads import Uploads
from speechlm.serve.workers import Workers

if TYPE_CHECKING:
    from speechlm.api.answer import Answer, Generation

MAX_PARTS = 1000
MAX_CLIPS = 32
MAX_CHARACTERS = 200_000


class TextPart(BaseModel):
    type: Literal["text"]
    text: str = Field(max_length=MAX_CHARACTERS)


class InputAudio(BaseModel):
    data: str
    """Its `format` is not asked for, since the bytes tell it."""


class AudioPart(BaseModel):
    type: Literal["input_audio"]
    input_audio: InputAudio


def _as_parts(content: Any) -> Any:
    is_text = content is None or isinstance(content, str)
    return [{"type": "text", "text": content or ""}] if is_text else content


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Annotated[TextPart | AudioPart, Field(discriminator="type")]],
        Field(max_length=MAX_PARTS),
        BeforeValidator(_as_parts),
    ]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(ApiRequest):
    messages: list[Message] = Field(max_length=MAX_PARTS)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    top_p: float = Field(1, gt=0, le=1)
    seed: int | None = Field(None, ge=0)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = 1
    modalities: tuple[str, ...] = ("text",)

    @field_validator("messages", mode="before")
    @classmethod
    def _few_parts(cls, messages: Any) -> Any:
        """Before each of them is looked at."""
        listed = messages if isinstance(messages, list) else ()
        contents = (one.get("content") for one in listed if isinstance(one, dict))
        if sum(len(one) for one in contents if isinstance(one, list)) > MAX_PARTS:
            raise ValueError(f"they have more than {MAX_PARTS} parts; send fewer")
        return messages

    @field_validator("messages")
    @classmethod
    def _within_limits(cls, messages: list[Message]) -> list[Message]:
        parts = [part for message in messages for part in message.content]
        texts = [part.text for part in parts if isinstance(part, TextPart)]
        if len(parts) - len(texts) > MAX_CLIPS or sum(map(len, texts)) > MAX_CHARACTERS:
            raise ValueError(
                f"they hold more than {MAX_CLIPS} clips or {MAX_CHARACTERS:,} characters; send less"
            )
        return messages

    def options(self) -> dict[str, Any]:
        options = {
            "max_frames": self.max_completion_tokens or self.max_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p if self.temperature else None,
            "seed": self.seed,
        }
        return {key: value for key, value in options.items() if value is not None}


async def complete(workers: Workers, name: str, request: ChatRequest) -> Response:
    growth = Growth() if request.stream else None

    def begin() -> "Answer":
        with workers.uploads() as uploads:
            messages = [_decoded(one, n, uploads) for n, one in enumerate(request.messages)]
            return workers.model.begin_chat(messages, growth, **request.options())

    answer = await workers.begin(begin)
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
    if growth:
        if answer.future.done():
            answer.generation()  # A refusal can still have its own status.
        chunks = _chunks(answer, growth, head, bool(request.stream_options.include_usage))
        response: Response = EventStream(answer, chunks)
    else:
        response = await workers.finish(answer, lambda: _completion(answer, head))
    ignored = request.ignored(
        top_p=request.top_p < 1 and not request.temperature,
        n=request.n != 1,
        modalities=request.modalities != ("text",),
    )
    return naming(ignored, response)


def _decoded(message: Message, number: int, uploads: Uploads) -> dict[str, Any]:
    """Built anew, so that the only paths in it are the server's own."""
    from speechlm.api.chat import parsed

    content = []
    for place, part in enumerate(message.content):
        if isinstance(part, TextPart):
            content.append({"type": "text", "text": part.text})
        else:
            name = f"messages[{number}].content[{place}]"
            [(_, _, data)] = parsed({"role": message.role, "content": [part.model_dump()]}, name)
            content.append({"type": "audio", "audio": uploads.as_wav(io.BytesIO(data), name)})
    return {"role": message.role, "content": content}


def _ending(generation: "Generation") -> dict[str, Any]:
    return {"index": 0, "finish_reason": "length" if generation.cut_off else "stop"}


def _usage(answer: "Answer") -> dict[str, int]:
    read, written = answer.lengths()
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _completion(answer: "Answer", head: dict[str, Any]) -> Response:
    generation = answer.generation()
    message = {"role": "assistant", "content": generation.output}
    body = {"choices": [_ending(generation) | {"message": message}], "usage": _usage(answer)}
    return JSONResponse(head | {"object": "chat.completion"} | body)


async def _chunks(
    answer: "Answer", growth: Growth, head: dict[str, Any], with_usage: bool
) -> AsyncIterator[Event]:
    head, unfinished = (
        head | {"object": "chat.completion.chunk"},
        {"index": 0, "finish_reason": None},
    )
    yield head | {"choices": [unfinished | {"delta": {"role": "assistant", "content": ""}}]}
    generation = cache(answer.generation)
    async for delta in growth.deltas(answer, lambda: generation().output):
        yield head | {"choices": [unfinished | {"delta": {"content": delta}}]}
    yield head | {"choices": [_ending(generation()) | {"delta": {}}]}
    if with_usage:
        yield head | {"choices": [], "usage": _usage(answer)}
    yield "[DONE]"
