"""Transcriptions and translations, in the forms that OpenAI's client reads."""

import zlib
from collections.abc import AsyncIterator
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from fastapi import UploadFile
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from pydantic import Field

from speechlm.languages import known_code
from speechlm.serve.events import Event, EventStream, Growth
from speechlm.serve.requests import MAX_INPUT_CHARACTERS, ApiRequest, naming
from speechlm.serve.workers import Workers

if TYPE_CHECKING:
    from speechlm.api.transcription import Transcription

TASKS = {"transcribe": "asr", "translate": "st"}


class TranslationRequest(ApiRequest):
    file: UploadFile
    language: str | None = None
    prompt: str = Field("", max_length=MAX_INPUT_CHARACTERS)
    response_format: Literal["json", "text", "verbose_json"] = "json"
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    stream: bool = False


class TranscriptionRequest(TranslationRequest):
    chunking_strategy: str = "auto"
    granularities: list[str] = Field([], alias="timestamp_granularities[]")

    def ignored(self, **is_ignored: object) -> list[str]:
        return super().ignored(
            **is_ignored,
            chunking_strategy=self.chunking_strategy != "auto",
            timestamp_granularities=set(self.granularities) - {"segment"},
        )


async def transcribe(workers: Workers, request: TranslationRequest, action: str) -> Response:
    model = workers.model
    options: dict[str, Any] = {}
    if request.language and model.languages:
        options["language"] = known_code(request.language, model.languages)
    if request.prompt and model.takes_prompt:
        options["prompt"] = request.prompt
    if request.temperature is not None:
        options["temperature"] = request.temperature
    ignored = request.ignored(
        language=request.language and not model.languages,
        prompt=request.prompt and not model.takes_prompt,
        response_format=request.stream and request.response_format == "verbose_json",
    )
    growth, seconds = Growth() if request.stream else None, 0.0

    timed = request.response_format == "verbose_json"

    def begin() -> "Transcription":
        nonlocal seconds
        with workers.uploads() as uploads:
            path = uploads.as_wav(request.file.file, request.file.filename or "the upload")
            seconds = uploads.seconds
            return model.begin_text(TASKS[action], path, growth, timed, **options)

    answer = await workers.begin(begin)
    if growth:
        if answer.future.done():
            answer.whole()  # A refusal can still have its own status.
        return naming(ignored, EventStream(answer, _events(answer, growth)))
    respond = partial(_response, answer, request.response_format, action, seconds)
    return naming(ignored, await workers.finish(answer, respond))


def _response(answer: "Transcription", form: str, action: str, seconds: float) -> Response:
    text = str(answer.whole())
    if form == "text":
        return PlainTextResponse(f"{text}\n")
    if form == "json":
        return JSONResponse({"text": text})
    transcript, segments = answer.transcript(), []
    for number, segment in enumerate(transcript.segments):
        details, data = answer.details(segment), segment.text.encode()
        segments.append(
            {
                "id": number,
                "seek": 0,
                "start": segment.start,
                "end": segment.end,
                "text": segment.text,
                "tokens": details.tokens,
                "temperature": details.temperature,
                "avg_logprob": details.mean_log_prob,
                "compression_ratio": len(data) / len(zlib.compress(data)),
                "no_speech_prob": details.no_speech,
            }
        )
    # OpenAI gives the language of the text, and Whisper translates into English.
    language = transcript.language and ("en" if action == "translate" else transcript.language)
    about = {"task": action, "language": language or "unknown", "duration": seconds}
    return JSONResponse({"text": text, **about, "segments": segments})


async def _events(answer: "Transcription", growth: Growth) -> AsyncIterator[Event]:
    async for delta in growth.deltas(answer, answer.whole):
        yield {"type": "transcript.text.delta", "delta": delta}
    yield {"type": "transcript.text.done", "text": answer.whole()}
