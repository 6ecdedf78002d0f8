"""The routes: OpenAI's API over one `SpeechLM`, live recognition, and the page."""

import time
from typing import TYPE_CHECKING, Annotated

from fastapi import FastAPI, Form, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from speechlm.serve import chat, live, speech, transcripts
from speechlm.serve.access import Access
from speechlm.serve.page import render_page
from speechlm.serve.refusals import add_refusals
from speechlm.serve.traffic import Metrics, Traffic
from speechlm.serve.uploads import MAX_MINUTES
from speechlm.serve.workers import Workers

if TYPE_CHECKING:
    from speechlm import SpeechLM

# No other site may frame the page, and no cache may hand it to someone without the key.
PAGE_HEADERS = {"Content-Security-Policy": "frame-ancestors 'self'", "Cache-Control": "no-store"}


def create_app(
    model: "SpeechLM",
    name: str,
    max_upload_mb: int,
    access: Access,
    max_requests: int = 64,
    max_streams: int = 8,
    max_minutes: int = MAX_MINUTES,
) -> FastAPI:
    # FastAPI's pages about the API load their scripts from the internet.
    app = FastAPI(openapi_url=None)
    metrics = Metrics(lambda: model.batched)
    workers = Workers(model, metrics, max_minutes)
    app.add_middleware(Traffic, most_requests=max_requests, metrics=metrics)
    add_refusals(app, max_upload_mb, access)  # Added last, it runs first.
    page, locked = render_page(model, name, max_upload_mb, max_minutes), render_page()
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
    async def transcribe(request: Annotated[transcripts.TranscriptRequest, Form()]) -> Response:
        return await transcripts.transcribe(workers, request, "transcribe")

    @app.post("/v1/audio/translations")
    async def translate(request: Annotated[transcripts.TranscriptRequest, Form()]) -> Response:
        return await transcripts.transcribe(workers, request, "translate")

    @app.post("/v1/audio/speech")
    async def speak(request: speech.SpeechRequest) -> Response:
        return await speech.speak(workers, request)

    @app.post("/v1/chat/completions")
    async def complete(request: chat.ChatRequest) -> Response:
        return await chat.complete(workers, name, request)

    app.add_api_websocket_route(live.ROUTE, live.LiveStreams(model, max_streams, metrics).serve)
    return app
