"""Live recognition over a WebSocket: samples come in, and each word goes out once it is known."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from starlette.status import WS_1008_POLICY_VIOLATION
from starlette.websockets import WebSocket, WebSocketDisconnect

from speechlm.errors import UserError
from speechlm.formats.transcript import Word
from speechlm.serve.access import SUBPROTOCOL
from speechlm.serve.refusals import error_body, error_response
from speechlm.serve.traffic import CLIENT_HAS_GONE, Metrics, busy

if TYPE_CHECKING:
    from speechlm import SpeechLM
    from speechlm.generate.live import LiveRecognizer

ROUTE = "/v1/audio/live"
IDLE_SECONDS = 30
MAX_MESSAGE_BYTES = 1 << 20
RATES = range(4000, 192_001)
# For uvicorn. Inflating would undo the limit on size, and a ping's answer would wait behind audio.
SERVER_OPTIONS: dict[str, Any] = {
    "ws_max_size": MAX_MESSAGE_BYTES,
    "ws_per_message_deflate": False,
    "ws_ping_interval": None,
}


class LiveStreams:
    def __init__(self, model: "SpeechLM", most: int, metrics: Metrics) -> None:
        self._model, self._most, self._metrics, self._open = model, most, metrics, 0
        # Their own, so that no upload delays a word.
        self._thread = ThreadPoolExecutor(1)
        metrics.streams.set_function(lambda: self._open)

    async def serve(self, socket: WebSocket) -> None:
        status = 500
        try:
            if self._open >= self._most:
                status = 429
                return await socket.send_denial_response(busy(self._most, "streams"))
            self._open += 1
            try:
                status = await self._converse(socket)
            except WebSocketDisconnect:
                status = CLIENT_HAS_GONE
            finally:
                self._open -= 1
        finally:
            self._metrics.requests.labels(ROUTE, status).inc()

    async def _converse(self, socket: WebSocket) -> int:
        """Returns the status."""
        try:
            rate, stream = _sample_rate(socket), await self._run(self._model.listen)
        except UserError as error:
            await socket.send_denial_response(error_response(400, str(error)))
            return 400
        await socket.accept(SUBPROTOCOL if SUBPROTOCOL in socket.scope["subprotocols"] else None)
        try:
            await self._recognize(socket, stream, rate)
        except (UserError, TimeoutError) as error:
            idle = f"the stream was idle for {IDLE_SECONDS} s. Send silence to keep it open."
            status, message = (400, str(error)) if isinstance(error, UserError) else (408, idle)
            with suppress(TimeoutError):
                await _send(socket, {"type": "error", **error_body(status, message)})
                await socket.close(WS_1008_POLICY_VIOLATION)
            return status
        await socket.close()
        return 200

    async def _recognize(self, socket: WebSocket, stream: "LiveRecognizer", rate: int) -> None:
        odd_byte = b""
        while data := await _receive(socket):
            data = odd_byte + data
            samples = np.frombuffer(data, "<i2", len(data) // 2)
            odd_byte = data[samples.nbytes :]
            self._metrics.audio.inc(len(samples) / rate)
            # In short turns, so that a client who sends a file does not hold up one who speaks.
            for start in range(0, len(samples), turn := rate // 4):
                await _send_words(
                    socket, await self._run(stream.feed, samples[start:][:turn], rate)
                )
        await _send_words(socket, await self._run(stream.finish))
        await _send(socket, {"type": "done"})

    async def _run(self, work: Any, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))


def _sample_rate(socket: WebSocket) -> int:
    text = socket.query_params.get("sample_rate", "")
    if not (text.isdecimal() and len(text) < 10 and int(text) in RATES):
        raise UserError(
            f"give the audio's rate, from {RATES[0]} to {RATES[-1]}: {ROUTE}?sample_rate=16000."
        )
    return int(text)


async def _receive(socket: WebSocket) -> bytes:
    """The next audio; none once the client has finished."""
    async with asyncio.timeout(IDLE_SECONDS):
        while (message := await socket.receive()).get("bytes") == b"":
            pass
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    if message.get("bytes") or (message.get("text") or "").strip() == "finish":
        return message.get("bytes") or b""
    raise UserError(
        "send mono 16-bit little-endian PCM as binary messages, then the text `finish`."
    )


async def _send_words(socket: WebSocket, words: list[Word]) -> None:
    for one in words:
        await _send(socket, {"type": "word", **one._asdict()})


async def _send(socket: WebSocket, event: dict[str, Any]) -> None:
    async with asyncio.timeout(IDLE_SECONDS):  # A client may have stopped reading.
        await socket.send_text(json.dumps(event))
