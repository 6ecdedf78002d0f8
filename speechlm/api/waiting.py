"""Two ways to wait for texts: for many in order, and for one as it grows."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from speechlm.api.answer import Answer
from speechlm.api.transcription import Transcription
from speechlm.errors import UserError
from speechlm.generate.scheduler import Scheduler

Input = TypeVar("Input")
Begun = TypeVar("Begun", bound=Answer | Transcription)
Result = TypeVar("Result")

# Inputs are read ahead until their features take this much, however few they are.
BATCH_BYTES = 128 << 20


def each_result(
    inputs: Iterable[Input | UserError],
    begin: Callable[[Input], Begun],
    read: Callable[[Begun], Result],
    batch_size: int,
) -> Iterator[Result | UserError]:
    """A bad input gives its error, and costs the others nothing."""
    ahead: deque[Begun | UserError] = deque()
    try:
        for one in inputs:
            try:
                if isinstance(one, UserError):
                    raise one
                ahead.append(begin(one))
            except UserError as error:
                ahead.append(error.with_traceback(None))
            while len(ahead) >= batch_size or _input_bytes(ahead) > BATCH_BYTES:
                yield _result_or_error(ahead.popleft(), read)
        while ahead:
            yield _result_or_error(ahead.popleft(), read)
    finally:
        for answer in ahead:
            if not isinstance(answer, UserError):
                answer.future.cancel()


def growing_text(
    begin: Callable[[Callable[[], object]], Answer | Transcription], scheduler: Scheduler
) -> Iterator[str]:
    """The text so far, whenever it has grown. `begin` is given what to call then."""
    has_grown, shown = threading.Event(), None
    answer = begin(has_grown.set)
    try:
        while not answer.future.done():
            scheduler.run(lambda: has_grown.is_set() or answer.future.done())
            has_grown.clear()
            if (text := answer.text_so_far()) and text != shown:
                yield (shown := text)
        if (text := str(answer.whole())) != shown:
            yield text
    finally:
        answer.future.cancel()


def _input_bytes(answers: Iterable[Answer | Transcription | UserError]) -> int:
    return sum(one.input_bytes for one in answers if not isinstance(one, UserError))


def _result_or_error(
    answer: Begun | UserError, read: Callable[[Begun], Result]
) -> Result | UserError:
    """An error comes without its traceback, which would keep a long recording in memory."""
    try:
        return answer if isinstance(answer, UserError) else read(answer)
    except UserError as error:
        return error.with_traceback(None)
