"""Requests to the model: how many may be open, dropping those whose client has gone, and counts."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from speechlm.serve.refusals import error_response

ROUTES = {f"/v1/audio/{name}" for name in ("transcriptions", "translations", "speech")}
ROUTES.add("/v1/chat/completions")
RETRY_SECONDS = 1
CLIENT_HAS_GONE = 499  # As nginx logs it.
SECONDS = 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300


class Metrics:
    def __init__(self, batched: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "speechlm_requests", "Requests that have ended.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "speechlm_request_seconds",
            "From a request's headers to the end of its answer.",
            ["route"],
            registry=registry,
            buckets=SECONDS,
        )
        self.audio = Counter("speechlm_audio_seconds", "Received.", registry=registry)
        self.open = Gauge("speechlm_open_requests", "Waiting or running.", registry=registry)
        self.streams = Gauge("speechlm_open_streams", "Live ones.", registry=registry)
        Gauge("speechlm_batched_outputs", "Being written.", registry=registry).set_function(batched)


def busy(most: int, what: str) -> Response:
    message = (
        f"the server is busy with {most} {what}. Try again, or start it with a higher --max-{what}."
    )
    return error_response(429, message, headers={"Retry-After": str(RETRY_SECONDS)})


class Traffic:
    def __init__(self, app: ASGIApp, most_requests: int, metrics: Metrics) -> None:
        self._app, self._most, self._metrics, self._open = app, most_requests, metrics, 0
        metrics.open.set_function(lambda: self._open)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or (route := scope["path"]) not in ROUTES:
            return await self._app(scope, receive, send)
        if self._open >= self._most:
            self._metrics.requests.labels(route, 429).inc()
            return await busy(self._most, "requests")(scope, receive, send)

        self._open, status, start = self._open + 1, 500, time.monotonic()
        try:
            status = await _while_client_waits(self._app, scope, receive, send)
        finally:
            self._open -= 1
            self._metrics.requests.labels(route, status).inc()
            if status == 200:
                self._metrics.seconds.labels(route).observe(time.monotonic() - start)


async def _while_client_waits(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> int:
    """Returns the status. Nothing else would tell a route that its client has gone."""
    has_body, status, is_answered = asyncio.Event(), CLIENT_HAS_GONE, False

    async def receive_body() -> Message:
        if has_body.is_set():
            await asyncio.Future()  # What comes now is for `watch`.
        message = await receive()
        if not message.get("more_body"):
            has_body.set()
        return message

    async def send_answer(message: Message) -> None:
        nonlocal status, is_answered
        status = message.get("status", status)
        is_answered = message["type"] == "http.response.body" and not message.get("more_body")
        await send(message)

    async def watch() -> None:
        await has_body.wait()
        await receive()
        if not is_answered:
            work.cancel()

    work = asyncio.ensure_future(app(scope, receive_body, send_answer))
    watcher = asyncio.create_task(watch())
    try:
        with suppress(asyncio.CancelledError):
            await work
    finally:
        watcher.cancel()
    return status if is_answered else CLIENT_HAS_GONE
