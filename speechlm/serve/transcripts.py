"""Transcriptions and translations, in the forms that OpenAI's client reads."""

import zlib
from collections.abc import AsyncIterator
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal

from fastapi import UploadFile
from fastapi.responses import JSONResponse, Response
from pydantic import Field

from speechlm.formats.transcript import Transcript
from speechlm.languages import known_code
from speechlm.serve.events import Event, EventStream, Growth
from speechlm.serve.requests import MAX_INPUT_CHARACTERS, ApiRequest, naming
from speechlm.serve.workers import Workers

if TYPE_CHECKING:
    from speechlm.api.transcription import Transcription

TASKS = {"transcribe": "asr", "translate": "st"}
WARNING_HEADER = "X-Warning"
# A longer recording is not refused for one piece that was cut off.
WHOLE_OR_NOTHING_SECONDS = 60

Outcome = tuple[Transcript, str | None]


class TranscriptRequest(ApiRequest):
    file: UploadFile
    language: str | None = None
    prompt: str = Field("", max_length=MAX_INPUT_CHARACTERS)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    granularities: list[Literal["segment", "word"]] = Field([], alias="timestamp_granularities[]")
    include: list[str] = Field([], alias="include[]")
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    chunking_strategy: str = "auto"
    stream: bool = False


async def transcribe(workers: Workers, request: TranscriptRequest, action: str) -> Response:
    model, form = workers.model, request.response_format
    is_verbose, is_subtitles = form == "verbose_json", form in ("srt", "vtt")
    options: dict[str, Any] = {"timed": True} if is_verbose or is_subtitles else {}
    if request.language and model.languages:
        options["language"] = known_code(request.language, model.languages)
    if request.prompt and model.takes_prompt:
        options["prompt"] = request.prompt
    if request.temperature is not None:
        options["temperature"] = request.temperature
    ignored = request.ignored(
        language=request.language and not model.languages,
        prompt=request.prompt and not model.takes_prompt,
        response_format=request.stream and is_subtitles,
        chunking_strategy=request.chunking_strategy != "auto",
        timestamp_granularities="word" in request.granularities and not is_verbose,
        **{"include[]": set(request.include) - ({"subtitles"} if is_verbose else set())},
    )
    growth = Growth() if request.stream else None

    def begin() -> "Transcription":
        with workers.uploads() as uploads:
            heard = partial(uploads.heard, request.file.file, request.file.filename or "the upload")
            return model.begin_text(TASKS[action], heard, growth, **options)

    answer = await workers.begin(begin)
    if growth is None:
        respond = partial(_response, answer, request, action)
        return naming(ignored, await workers.finish(answer, respond))
    outcome = cache(partial(_outcome, answer))
    if answer.future.done():
        outcome()  # A refusal can still have its own status.

    async def events() -> AsyncIterator[Event]:
        async for delta in growth.deltas(answer, lambda: outcome()[0].text):
            yield {"type": "transcript.text.delta", "delta": delta}
        body = await workers.finish(answer, lambda: _as_json(answer, outcome(), request, action))
        yield {"type": "transcript.text.done", **body}

    return naming(ignored, EventStream(answer, events()))


def _outcome(answer: "Transcription") -> Outcome:
    """With a warning, if a piece was cut off."""
    from speechlm.api import CutOff

    try:
        return answer.transcript(), None
    except CutOff as error:
        if error.transcript is None or error.transcript.seconds <= WHOLE_OR_NOTHING_SECONDS:
            raise
        return error.transcript, str(error)


def _response(answer: "Transcription", request: TranscriptRequest, action: str) -> Response:
    transcript, warning = outcome = _outcome(answer)
    form = request.response_format
    headers = {WARNING_HEADER: warning.encode("ascii", "replace").decode()} if warning else {}
    if form == "vtt":
        return Response(transcript.vtt(), 200, headers, "text/vtt")
    if form in ("text", "srt"):
        text = transcript.srt() if form == "srt" else f"{transcript.text}\n"
        return Response(text, 200, headers, "text/plain")
    return JSONResponse(_as_json(answer, outcome, request, action), 200, headers)


def _as_json(
    answer: "Transcription", outcome: Outcome, request: TranscriptRequest, action: str
) -> dict[str, Any]:
    transcript, warning = outcome
    body: dict[str, Any] = {"text": transcript.text} | ({"warning": warning} if warning else {})
    if request.response_format != "verbose_json":
        return body
    # OpenAI gives the language of the text, and Whisper translates into English.
    language = transcript.language and ("en" if action == "translate" else transcript.language)
    body |= {"task": action, "language": language or "unknown", "duration": transcript.seconds}
    body["segments"] = []
    for number, segment in enumerate(transcript.segments):
        details, text = answer.details(segment), segment.text.encode()
        body["segments"].append(
            {
                "id": number,
                "seek": 0,
                "start": segment.start,
                "end": segment.end,
                "text": segment.text,
                "tokens": details.tokens,
                "temperature": details.temperature,
                "avg_logprob": details.mean_log_prob,
                "compression_ratio": len(text) / len(zlib.compress(text)),
                "no_speech_prob": details.no_speech,
            }
        )
    if "word" in request.granularities:
        body["words"] = [word._asdict() for word in transcript.words]
    if "subtitles" in request.include:
        body["subtitles"] = {"srt": transcript.srt(), "vtt": transcript.vtt()}
    return body
