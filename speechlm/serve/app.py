"""The routes: OpenAI's audio API over one `SpeechLM`, and the page."""

import asyncio
import logging
import time
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

from fastapi import FastAPI, Form, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from speechlm.languages import known_code
from speechlm.serve.access import Access
from speechlm.serve.encodings import audio_response
from speechlm.serve.page import render_page
from speechlm.serve.refusals import add_refusals
from speechlm.serve.requests import SpeechRequest, TranscriptionRequest, TranslationRequest
from speechlm.serve.traffic import Metrics, Traffic
from speechlm.serve.transcripts import TranscriptStream, transcript_response
from speechlm.serve.workers import Workers

if TYPE_CHECKING:
    from speechlm import SpeechLM
    from speechlm.api.answer import Answer

logger = logging.getLogger(__name__)

IGNORED_HEADER = "X-Ignored-Fields"
TASKS = {"transcribe": "asr", "translate": "st"}
STOCK_VOICES = (
    *("alloy", "ash", "ballad", "coral", "echo", "fable", "nova"),
    *("onyx", "sage", "shimmer", "verse", "marin", "cedar"),
)
# No other site may frame the page, and no cache may hand it to someone without the key.
PAGE_HEADERS = {"Content-Security-Policy": "frame-ancestors 'self'", "Cache-Control": "no-store"}


def create_app(
    model: "SpeechLM", name: str, max_upload_mb: int, access: Access, max_requests: int = 64
) -> FastAPI:
    # FastAPI's pages about the API load their scripts from the internet.
    app = FastAPI(openapi_url=None)
    workers, metrics = Workers(model), Metrics(lambda: model.batched)
    app.add_middleware(Traffic, most_requests=max_requests, metrics=metrics)
    add_refusals(app, max_upload_mb, access)  # Added last, it runs first.
    page, locked = render_page(model, name, max_upload_mb), render_page()
    entry = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "speechlm"}
    entry |= {"tasks": model.tasks, "voices": model.speakers, "languages": model.languages}

    @app.get("/")
    async def show_page(request: Request) -> Response:
        return HTMLResponse(page if access.has_key(request) else locked, headers=PAGE_HEADERS)

    @app.get("/health")
    async def tell_health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def tell_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [entry]})

    @app.get("/v1/models/{wanted:path}")
    async def show_model(wanted: str) -> Response:
        if wanted != name:
            raise HTTPException(404, f"this server's one model is {name!r}, not {wanted!r}.")
        return JSONResponse(entry)

    @app.post("/v1/audio/transcriptions")
    async def transcribe(request: Annotated[TranscriptionRequest, Form()]) -> Response:
        return await _listen(model, workers, metrics, request, "transcribe")

    @app.post("/v1/audio/translations")
    async def translate(request: Annotated[TranslationRequest, Form()]) -> Response:
        return await _listen(model, workers, metrics, request, "translate")

    @app.post("/v1/audio/speech")
    async def speak(request: SpeechRequest) -> Response:
        speaker = _speaker(request.voice, model.speakers)
        begin = partial(model.begin_speech, request.input, speaker, None, request.seed)
        answer = await workers.begin(begin)

        def encode() -> Response:
            speech: Any = answer.whole()
            return audio_response(speech.samples, speech.sample_rate, request.response_format)

        ignored = request.ignored(speed=request.speed != 1, stream=request.stream)
        return _naming(ignored, await workers.finish(answer, encode))

    return app


async def _listen(
    model: "SpeechLM", workers: Workers, metrics: Metrics, request: TranslationRequest, action: str
) -> Response:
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
    has_grown, loop, seconds = asyncio.Event(), asyncio.get_running_loop(), 0.0
    on_progress = partial(loop.call_soon_threadsafe, has_grown.set) if request.stream else None

    def begin() -> "Answer":
        nonlocal seconds
        name = request.file.filename or "the upload"
        with workers.as_wav(request.file.file, name) as (path, seconds):
            metrics.audio.inc(seconds)
            return model.begin_text(TASKS[action], path, on_progress, **options)

    answer = await workers.begin(begin)
    if request.stream:
        if answer.future.done():
            answer.whole()  # A refusal can still have its own status.
        return _naming(ignored, TranscriptStream(answer, has_grown))
    respond = partial(transcript_response, answer, request.response_format, action, seconds)
    return _naming(ignored, await workers.finish(answer, respond))


def _naming(ignored: Iterable[str], response: Response) -> Response:
    """The names are the client's, so they are quoted, and their length is limited."""
    if names := ", ".join(quote(name, "[]", errors="replace") for name in ignored)[:1000]:
        logger.warning(f"a request's fields had no effect: {names}")
        response.headers[IGNORED_HEADER] = names
    return response


def _speaker(voice: str | None, speakers: list[str]) -> str | None:
    """Many clients offer only OpenAI's voices, so these stand for the speakers in turn."""
    if voice in speakers or voice not in STOCK_VOICES:
        return voice or None
    return speakers[STOCK_VOICES.index(voice) % len(speakers)] if speakers else None
