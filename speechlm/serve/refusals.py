"""Every failure answered in the shape of OpenAI's errors, and what is refused before a route."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from speechlm.errors import UserError
from speechlm.serve.access import Access

MEGABYTE = 1 << 20


class Gate:
    """Checks the caller and the size. A route's dependencies would run once the body is read."""

    def __init__(self, app: ASGIApp, access: Access, megabytes: int) -> None:
        self._app, self._access, self._megabytes = app, access, megabytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            self._check_size(received)
            return message

        answer, request = self._app, HTTPConnection(scope)
        try:
            self._access.check(request)
            self._check_size(int(request.headers.get("content-length", 0)))
        except HTTPException as error:
            answer = error_response(error.status_code, error.detail, headers=error.headers)
        await answer(scope, receive_within_limit, send)

    def _check_size(self, size: int) -> None:
        # Starlette's own limit answers in plain text, and does not say what the limit is.
        if size > self._megabytes * MEGABYTE:
            raise HTTPException(
                413,
                f"the request is larger than the limit of {self._megabytes} MB. Send a shorter or "
                "compressed recording, or start the server with a higher --max-upload-mb.",
            )


def error_response(
    status: int, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    return JSONResponse(error_body(status, message, param), status, headers)


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = "rate_limit_error" if status == 429 else kind
    return {"error": {"message": message, "type": kind, "param": param, "code": None}}


def add_refusals(app: FastAPI, max_upload_mb: int, access: Access) -> None:
    app.add_middleware(Gate, access=access, megabytes=max_upload_mb)

    @app.exception_handler(UserError)
    async def mistake(_: Request, error: UserError) -> JSONResponse:
        return error_response(400, str(error))

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        # A place is ("body", field, ...); for broken JSON, ("body", character).
        field = next((name for name in first["loc"][1:2] if isinstance(name, str)), None)
        if field is None:
            message = "the body must be a JSON object, with Content-Type: application/json"
            return error_response(400, f"{message} ({first['msg']}).")
        cause = first["msg"].removeprefix("Value error, ")
        # Below a field, a place also holds the names of types.
        indexed = "".join(
            f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"][2:5]
        )
        place = field + indexed * (field == "messages")
        return error_response(400, f"{place}: {cause[:500]}.", field)

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> JSONResponse:
        message = error.detail
        if message in ("Not Found", "Method Not Allowed"):
            message = (
                f"there is no {request.method} {request.url.path}. This server answers POST "
                "/v1/audio/transcriptions, translations and speech, POST /v1/chat/completions, "
                "GET /v1/models, /health and /metrics, and a WebSocket at /v1/audio/live."
            )
        return error_response(error.status_code, message, headers=error.headers)

    @app.exception_handler(Exception)
    async def crashed(_: Request, error: Exception) -> JSONResponse:
        # uvicorn logs the traceback and drops the connection, which a client must not use again.
        message = f"the server failed ({type(error).__name__}); its log has the cause."
        return error_response(500, message, headers={"Connection": "close"})
