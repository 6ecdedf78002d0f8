"""The routes: OpenAI's audio API over one `SpeechLM`, and the page."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import FastAPI, Form, Request
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response

from speechlm.languages import known_code
from speechlm.serve.access import Access
from speechlm.serve.encodings import audio_response
from speechlm.serve.page import render_page
from speechlm.serve.refusals import add_refusals
from speechlm.serve.requests import SpeechRequest, TranscriptionRequest
from speechlm.serve.uploads import UploadDecoder

if TYPE_CHECKING:
    from speechlm import SpeechLM

STOCK_VOICES = (
    *("alloy", "ash", "ballad", "coral", "echo", "fable", "nova"),
    *("onyx", "sage", "shimmer", "verse", "marin", "cedar"),
)
# No other site may frame the page, and no cache may hand it to someone without the key.
PAGE_HEADERS = {"Content-Security-Policy": "frame-ancestors 'self'", "Cache-Control": "no-store"}


def create_app(model: "SpeechLM", name: str, max_upload_mb: int, access: Access) -> FastAPI:
    # FastAPI's pages about the API load their scripts from the internet.
    app = FastAPI(openapi_url=None)
    add_refusals(app, max_upload_mb, access)
    # A model serves one caller at a time. The others wait here, while the page still answers.
    worker, uploads = ThreadPoolExecutor(max_workers=1), UploadDecoder()
    page, locked = render_page(model, name, max_upload_mb), render_page()
    started = int(time.time())

    @app.get("/")
    async def show_page(request: Request) -> Response:
        return HTMLResponse(page if access.has_key(request) else locked, headers=PAGE_HEADERS)

    @app.get("/v1/models")
    async def list_models() -> Response:
        entry = {"id": name, "object": "model", "created": started, "owned_by": "speechlm"}
        abilities = {"tasks": model.tasks, "voices": model.speakers, "languages": model.languages}
        return JSONResponse({"object": "list", "data": [entry | abilities]})

    @app.post("/v1/audio/transcriptions")
    async def transcribe(request: Annotated[TranscriptionRequest, Form()]) -> Response:
        return await asyncio.wrap_future(worker.submit(_transcribe, model, uploads, request))

    @app.post("/v1/audio/speech")
    async def speak(request: SpeechRequest) -> Response:
        return await asyncio.wrap_future(worker.submit(_speak, model, request))

    return app


def _transcribe(
    model: "SpeechLM", uploads: UploadDecoder, request: TranscriptionRequest
) -> Response:
    options: dict[str, Any] = {}
    # Clients send a language by habit, also to a model that has no choice of them.
    if request.language and model.languages:
        options["language"] = known_code(request.language, model.languages)
    if request.temperature is not None:
        options["temperature"] = request.temperature
    upload = request.file
    with uploads.as_wav(upload.file, upload.filename or "the upload") as (path, seconds):
        text = model.transcribe(path, **options)
    if request.response_format == "text":
        return PlainTextResponse(f"{text}\n")
    answer: dict[str, Any] = {"text": text}
    if request.response_format == "verbose_json":
        language = options.get("language", "unknown")
        answer |= {"task": "transcribe", "language": language, "duration": seconds}
        answer["segments"] = [{"id": 0, "start": 0.0, "end": seconds, "text": text}]
    return JSONResponse(answer)


def _speak(model: "SpeechLM", request: SpeechRequest) -> Response:
    speaker = _speaker(request.voice, model.speakers)
    speech = model.speak(request.input, speaker=speaker, seed=request.seed)
    return audio_response(speech.samples, speech.sample_rate, request.response_format)


def _speaker(voice: str | None, speakers: list[str]) -> str | None:
    """Many clients offer only OpenAI's voices, so these stand for the speakers in turn."""
    if voice in speakers or voice not in STOCK_VOICES:
        return voice or None
    return speakers[STOCK_VOICES.index(voice) % len(speakers)] if speakers else None
