"""One sentence of speech, whose start can be heard while its end is still being made."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from speechlm.api.answer import Answer, Speech
from speechlm.api.call import OnProgress
from speechlm.generate.scheduler import Scheduler

PAUSE_SECONDS = 0.25


class Sentence(NamedTuple):
    submit: Callable[[OnProgress], Answer]
    is_first: bool
    cuts: tuple[int, ...] = ()
    """When it has this many frames, it gives the sound that they settle."""

    def begin(self) -> "Speaking":
        return Speaking(self)


class Piece(NamedTuple):
    future: Future[None]
    read: Callable[[], Speech]
    """To be called in turn, once the future is done. There may be no samples."""


class Speaking:
    """Making one submits the sentence. Cancelling its `future` drops it."""

    def __init__(self, sentence: Sentence) -> None:
        self._is_first, self._given = sentence.is_first, 0
        self._reached: dict[int, Future[None]] = {}
        self._answer = sentence.submit(self._wake if sentence.cuts else None)
        self._reached = {cut: Future() for cut in sentence.cuts}
        self.future = self._answer.future
        self.future.add_done_callback(lambda _: self._wake(has_ended=True))
        self.pieces = [Piece(one, partial(self._start, cut)) for cut, one in self._reached.items()]
        self.pieces.append(Piece(self.future, self._rest))

    def stream(self, scheduler: Scheduler) -> Iterator[Speech]:
        try:
            for piece in self.pieces:
                scheduler.run(piece.future.done)
                if len((speech := piece.read()).samples) or piece.future is self.future:
                    yield speech
        finally:
            self.future.cancel()

    def _wake(self, has_ended: bool = False) -> None:
        for cut, future in self._reached.items():
            if not future.done() and (has_ended or self._answer.frames_so_far >= cut):
                with suppress(InvalidStateError):  # Another thread may cancel it meanwhile.
                    future.set_result(None)

    def _start(self, cut: int) -> Speech:
        if self._answer.frames_so_far < cut:  # It has ended early, perhaps with an error.
            return self._rest()
        return self._new_part(self._answer.start_of_speech(cut))

    def _rest(self) -> Speech:
        return self._new_part(cast(Speech, self._answer.whole()))

    def _new_part(self, speech: Speech) -> Speech:
        """Models learn from clips with little silence, so the pause is ours."""
        pause = 0 if self._is_first else round(PAUSE_SECONDS * speech.sample_rate)
        samples = np.pad(speech.samples, (pause, 0))[self._given :]
        self._given += len(samples)
        return Speech(samples, speech.sample_rate)
