"""The threads behind the routes: one takes the model's steps, and a few read and write audio."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from queue import LifoQueue
from typing import TYPE_CHECKING, Protocol, TypeVar

from speechlm.serve.traffic import Metrics
from speechlm.serve.uploads import UploadDecoder, Uploads

if TYPE_CHECKING:
    from speechlm import SpeechLM


class Pending(Protocol):
    @property
    def future(self) -> Future[None]: ...


Result = TypeVar("Result")
Begun = TypeVar("Begun", bound=Pending)

AUDIO_THREADS = 4


class Workers:
    def __init__(self, model: "SpeechLM", metrics: Metrics, max_minutes: int) -> None:
        self.model, self._metrics = model, metrics
        self._steps, self._audio = ThreadPoolExecutor(1), ThreadPoolExecutor(AUDIO_THREADS)
        self._uploads: LifoQueue[UploadDecoder] = LifoQueue()
        for _ in range(AUDIO_THREADS):
            self._uploads.put(UploadDecoder(max_minutes))

    @contextmanager
    def uploads(self) -> Iterator[Uploads]:
        decoder = self._uploads.get()
        try:
            with Uploads(decoder) as uploads:
                yield uploads
            self._metrics.audio.inc(uploads.seconds)
        finally:
            self._uploads.put(decoder)

    async def begin(self, submit: Callable[[], Begun]) -> Begun:
        """Whoever gets the answer must await or cancel its future."""
        submitted = self._audio.submit(submit)
        submitted.add_done_callback(lambda _: self._steps.submit(self.model.work))
        try:
            return await asyncio.wrap_future(submitted)
        except asyncio.CancelledError:
            submitted.add_done_callback(_drop)  # A thread cannot be stopped midway.
            raise

    async def finish(self, answer: Pending, read: Callable[[], Result]) -> Result:
        ended = asyncio.wrap_future(answer.future)
        await asyncio.gather(ended, return_exceptions=True)  # `read` raises what went wrong.
        return await self.in_thread(read)

    async def in_thread(self, work: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._audio.submit(work))


def _drop(submitted: "Future[Begun]") -> None:
    if not submitted.cancelled() and submitted.exception() is None:
        submitted.result().future.cancel()
