"""A recording of any length, as one task of one model hears it."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import compress
from typing import Any

import numpy as np

from speechlm.api.answer import refusing_what_does_not_fit
from speechlm.api.inputs import Encoded, make_request
from speechlm.api.pieces import PAUSE_SECONDS, pieces_for
from speechlm.formats.audio import from_array
from speechlm.formats.audio.activity import FRAME_RATE, Activity, voice_activity
from speechlm.formats.audio.decoding import open_recording
from speechlm.formats.audio.spooled import Samples, spooled
from speechlm.formats.transcript import Word
from speechlm.generate.request import Request
from speechlm.models.decoder import Decoder
from speechlm.models.word_times import audio_tokenizer, timed_words
from speechlm.sequence.task import Task
from speechlm.tokenizers.base import Tokenizer

# A piece under this length leans to the language of the speech around it.
SURE_SECONDS, AROUND_SECONDS, IDENTIFIED_SECONDS = 5, 120, 30

Span = tuple[float, float]
Hear = Callable[[int, Tokenizer | None], tuple[Samples, Activity, np.ndarray | None]]
"""Gives a recording at a rate. If another process does so, that may also encode all of it."""


def _hear(audio: Any, rate: int, _tokenizer: Tokenizer | None) -> tuple[Samples, Activity, None]:
    samples: Samples
    if isinstance(audio, tuple):
        samples = from_array(audio[0], audio[1], rate)
    else:
        with open_recording(str(audio)) as file:
            samples = spooled(file, rate)
    return samples, voice_activity(samples, rate), None


class Recording:
    """It no longer needs its file. Times are in seconds."""

    def __init__(
        self, decoder: Decoder, task: Task, audio: Any, pause: float = PAUSE_SECONDS, **fields: Any
    ) -> None:
        """`audio` is a path, (samples, rate) or a `Hear`. `fields` are set in each request."""
        self.decoder, self.task, self._fields = decoder, task, fields
        tokenizer = audio_tokenizer(decoder, task)
        self._rate = tokenizer.sample_rate
        # Any other may hold a network, which is not worth sending to another process.
        is_light = decoder.folder.config.tokenizers[task.conditions[0].tokenizer].type == "log_mel"
        hear: Hear = audio if callable(audio) else partial(_hear, audio)
        with refusing_what_does_not_fit():
            self._samples, self.activity, self._all = hear(
                self._rate, tokenizer if is_light else None
            )
        self.seconds, self.bytes = len(self._samples) / self._rate, 4 * len(self._samples)
        self.pieces = pieces_for(decoder, task, self.activity, self.seconds, pause)
        self._languages: dict[int, str] = {}

    def request(self, span: Span) -> Request:
        audio: Any
        if self._all is not None and span == (0, self.seconds):
            audio = Encoded(self._all)
        else:
            audio = self._part(span), self._rate
        # A Whisper's task may name a table of languages, but it also takes `language`, or none.
        language = [None for _ in self.task.conditions[1:] if self.decoder.languages]
        request = make_request(self.decoder, self.task, [audio, *language])
        vars(request).update(self._fields)
        if span[1] - span[0] < SURE_SECONDS and self.pieces not in ([], [span]):
            request.usual_language = partial(self._language_around, span[0])
        return request

    def _language_around(self, moment: float) -> str:
        """Of the longest pieces of its group, heard together."""
        place = bisect_right(self.pieces, moment, key=lambda piece: piece[0])
        if (group := int(self._groups[max(0, place - 1)])) not in self._languages:
            own = compress(self.pieces, self._groups == group)
            longest = sorted(own, key=lambda piece: piece[0] - piece[1])
            samples = np.concatenate(list(map(self._part, longest)))
            tokenizer = audio_tokenizer(self.decoder, self.task)
            tokens = tokenizer.encode(samples[: IDENTIFIED_SECONDS * self._rate])
            self._languages[group] = self.decoder.identify(tokens)
        return self._languages[group]

    @cached_property
    def _groups(self) -> np.ndarray:
        """That of each piece. All hold about as much speech, whatever the size of a batch."""
        lengths = np.diff(self.pieces)[:, 0]
        count = max(1, round(lengths.sum() / AROUND_SECONDS))
        return (lengths.cumsum() - lengths / 2) * count // lengths.sum()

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
