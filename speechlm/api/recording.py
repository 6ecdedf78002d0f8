"""A recording of any length, as one task of one model hears it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from speechlm.api.answer import refusing_what_does_not_fit
from speechlm.api.inputs import make_request
from speechlm.api.pieces import PAUSE_SECONDS, pieces_for
from speechlm.formats.audio import from_array
from speechlm.formats.audio.activity import FRAME_RATE, voice_activity
from speechlm.formats.audio.decoding import open_recording
from speechlm.formats.audio.spooled import Samples, spooled
from speechlm.formats.transcript import Word
from speechlm.generate.request import Request
from speechlm.models.decoder import Decoder
from speechlm.models.word_times import audio_tokenizer, timed_words
from speechlm.sequence.task import Task

Span = tuple[float, float]


class Recording:
    """It no longer needs its file. Times are in seconds."""

    def __init__(
        self, decoder: Decoder, task: Task, audio: Any, pause: float = PAUSE_SECONDS, **fields: Any
    ) -> None:
        """`audio` is a path or (samples, rate). `fields` are set in each of its requests."""
        self.decoder, self.task, self._fields = decoder, task, fields
        self._rate = audio_tokenizer(decoder, task).sample_rate
        self._samples: Samples
        with refusing_what_does_not_fit():
            if isinstance(audio, tuple):
                self._samples = from_array(audio[0], audio[1], self._rate)
            else:
                with open_recording(str(audio)) as file:
                    self._samples = spooled(file, self._rate)
            self.activity = voice_activity(self._samples, self._rate)
        self.seconds, self.bytes = len(self._samples) / self._rate, 4 * len(self._samples)
        self.pieces = pieces_for(decoder, task, self.activity, self.seconds, pause)

    def request(self, span: Span) -> Request:
        request = make_request(self.decoder, self.task, [(self._part(span), self._rate)])
        vars(request).update(self._fields)
        return request

    def timed(self, span: Span, request: Request, words: Sequence[str]) -> list[Word]:
        """These words, which are all that is said in the span that the request was made of."""
        samples, activity = self._part(span), self.activity.part(*span)
        return timed_words(self.decoder, self.task, request, samples, activity, words, span[0])

    def spoken(self, start: float, end: float) -> float:
        """The seconds of speech between them."""
        return float(np.ptp(np.interp([start, max(start, end)], *self.clock)))

    @cached_property
    def clock(self) -> tuple[np.ndarray, np.ndarray]:
        """Moments, and the speech before each. A slight drift in pauses makes it invertible."""
        moments = np.concatenate([[0], self.activity.speech().ravel(), [len(self.activity.level)]])
        spoken = np.cumsum(np.diff(moments, prepend=0) * (np.arange(len(moments)) % 2 == 0))
        return moments / FRAME_RATE, (spoken + 1e-6 * moments) / FRAME_RATE

    def _part(self, span: Span) -> np.ndarray:
        return self._samples[round(span[0] * self._rate) : round(span[1] * self._rate)]
