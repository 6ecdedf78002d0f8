"""The routes: OpenAI's audio API over one `SpeechLM`, and the page."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated, Any

import jinja2
from fastapi import FastAPI, Form
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response

from speechlm.serve import audio
from speechlm.serve.refusals import add_refusals
from speechlm.serve.requests import MAX_INPUT_CHARACTERS, SpeechRequest, TranscriptionRequest

if TYPE_CHECKING:
    from speechlm import SpeechLM

STOCK_VOICES = (
    *("alloy", "ash", "ballad", "coral", "echo", "fable", "nova"),
    *("onyx", "sage", "shimmer", "verse", "marin", "cedar"),
)


def create_app(model: "SpeechLM", name: str, max_upload_mb: int) -> FastAPI:
    # FastAPI's pages about the API load their scripts from the internet.
    app = FastAPI(openapi_url=None)
    add_refusals(app, max_upload_mb)
    # A model serves one caller at a time. The others wait here, while the page still answers.
    worker = ThreadPoolExecutor(max_workers=1)
    page, started = _page(model, name, max_upload_mb), int(time.time())

    @app.get("/")
    async def show_page() -> Response:
        return HTMLResponse(page)

    @app.get("/v1/models")
    async def list_models() -> Response:
        entry = {"id": name, "object": "model", "created": started, "owned_by": "speechlm"}
        abilities = {"tasks": model.tasks, "voices": model.speakers, "languages": model.languages}
        return JSONResponse({"object": "list", "data": [entry | abilities]})

    @app.post("/v1/audio/transcriptions")
    async def transcribe(request: Annotated[TranscriptionRequest, Form()]) -> Response:
        return await asyncio.wrap_future(worker.submit(_transcribe, model, request))

    @app.post("/v1/audio/speech")
    async def speak(request: SpeechRequest) -> Response:
        return await asyncio.wrap_future(worker.submit(_speak, model, request))

    return app


def _page(model: "SpeechLM", name: str, max_upload_mb: int) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("speechlm.serve"), autoescape=True)
    return environment.get_template("page.html.j2").render(
        model=model, name=name, max_upload_mb=max_upload_mb, max_characters=MAX_INPUT_CHARACTERS
    )


def _transcribe(model: "SpeechLM", request: TranscriptionRequest) -> Response:
    samples, rate = audio.decode(request.file.file, request.file.filename or "the upload")
    # Clients send a language by habit, also to a model that has no choice of them.
    language = request.language if model.languages else None
    given = {"language": language, "temperature": request.temperature}
    options: dict[str, Any] = {key: value for key, value in given.items() if value}
    text = model.transcribe((samples, rate), **options)
    if request.response_format == "text":
        return PlainTextResponse(f"{text}\n")
    answer: dict[str, Any] = {"text": text}
    if request.response_format == "verbose_json":
        seconds = len(samples) / rate
        answer |= {"task": "transcribe", "language": language or "unknown", "duration": seconds}
        answer["segments"] = [{"id": 0, "start": 0.0, "end": seconds, "text": text}]
    return JSONResponse(answer)


def _speak(model: "SpeechLM", request: SpeechRequest) -> Response:
    speaker = _speaker(request.voice, model.speakers)
    speech = model.speak(request.input, speaker=speaker, seed=request.seed)
    encoding = audio.ENCODINGS[request.response_format]
    content = audio.encode(speech.samples, speech.sample_rate, encoding)
    return Response(content, media_type=encoding.media_type)


def _speaker(voice: str | None, speakers: list[str]) -> str | None:
    """Many clients offer only OpenAI's voices, so these stand for the speakers in turn."""
    if voice in speakers or voice not in STOCK_VOICES:
        return voice or None
    return speakers[STOCK_VOICES.index(voice) % len(speakers)] if speakers else None
