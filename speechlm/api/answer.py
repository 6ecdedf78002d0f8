"""A request on its way through the scheduler, and what a caller gets from it."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from speechlm.api.limits import why_cut_off, why_unanswered
from speechlm.config import DecodeConfig
from speechlm.devices import if_out_of_memory
from speechlm.errors import UserError
from speechlm.formats.audio.encoding import write_audio
from speechlm.formats.transcript import Transcript
from speechlm.generate.request import Request
from speechlm.models.decoder import Decoder
from speechlm.sequence.task import Task
from speechlm.tokenizers.base import AudioTokenizer


class Speech(NamedTuple):
    samples: np.ndarray
    """Mono float32."""
    sample_rate: int

    def save(self, path: str | os.PathLike[str]) -> None:
        """As WAV, or as FLAC, MP3 or Opus if the name says so."""
        write_audio(Path(path), self.samples, self.sample_rate)


@dataclass(frozen=True)
class Generation:
    outputs: tuple[str | Speech, ...]
    """One for each target of the task."""
    nbest: tuple[tuple[str | Speech, float], ...]
    """The last target's hypotheses with their scores, best first."""
    cut_off: bool
    """Whether the length limit ended it."""

    @property
    def output(self) -> str | Speech:
        return self.outputs[-1]


class CutOff(UserError):
    """The answer reached a limit before it ended."""

    output: str | Speech
    """As far as it got."""
    transcript: Transcript | None = None
    """Of a recording whose other pieces, or whose words before a loop, are worth keeping."""


class Answer:
    """Making one submits the request. Cancelling its `future` drops it."""

    def __init__(
        self,
        decoder: Decoder,
        task: Task,
        request: Request,
        config: DecodeConfig,
        may_cut: bool = False,
        on_progress: Callable[[], object] | None = None,
    ) -> None:
        """With `may_cut`, the caller set the limit, and expects the answer to be cut off there."""
        self._decoder, self._task, self._request = decoder, task, request
        self._config, self._may_cut, self._on_progress = config, may_cut, on_progress
        self._tokens = np.empty((0, 1), np.int64)
        request.on_tokens = self._keep if on_progress else None
        self.input_bytes = sum(segment.tokens.nbytes for segment in request.segments)
        job = decoder.answer(task, request, config)
        self.future = decoder.scheduler.submit(job, config.batch_size)

    def text_so_far(self) -> str:
        """Needs `on_progress`. A letter of several tokens is left out until it is whole."""
        return str(self._decode(self._request.targets[-1], self._tokens)).rstrip("\ufffd")

    @property
    def frames_so_far(self) -> int:
        """Needs `on_progress`."""
        return len(self._tokens)

    def start_of_speech(self, frames: int) -> Speech:
        """What that many of the frames so far settle."""
        tokenizer = cast(AudioTokenizer, self._decoder.tokenizer(self._request.targets[-1]))
        return Speech(tokenizer.decode_start(self._tokens[:frames]), tokenizer.sample_rate)

    def generation(self) -> Generation:
        """Waits for it."""
        request = self._request
        wait_for(self._decoder, self.future)
        with refusing_what_does_not_fit():
            if request.problem:
                raise UserError(why_unanswered(self._decoder, self._task, request))
            decoded = [
                [(self._decode(name, found.tokens), found.score) for found in hypotheses]
                for name, hypotheses in zip(request.targets, request.outputs, strict=True)
            ]
        cut_off = any(hypotheses[0].cut_off for hypotheses in request.outputs)
        return Generation(tuple(d[0][0] for d in decoded), tuple(decoded[-1]), cut_off)

    def whole(self) -> str | Speech:
        """The output, for a caller who does not see `cut_off`."""
        result = self.generation()
        if not result.cut_off or self._may_cut:
            return result.output
        why = why_cut_off(self._decoder, self._task, self._request, self._config)
        error = CutOff(f"the answer was cut off: {why}")
        error.output = result.output
        raise error

    def lengths(self) -> tuple[int, int]:
        """Of a finished one: the tokens or frames of its inputs, and of its output."""
        read = sum(len(segment.tokens) for segment in self._request.segments)
        return read, len(self._request.outputs[-1][0].tokens)

    def _keep(self, tokens: np.ndarray, _is_whole: bool) -> None:
        self._tokens = tokens
        assert self._on_progress is not None
        self._on_progress()

    def _decode(self, name: str, tokens: np.ndarray) -> str | Speech:
        tokenizer = self._decoder.tokenizer(name)
        value = tokenizer.decode(tokens)
        return (
            Speech(value, tokenizer.sample_rate) if isinstance(tokenizer, AudioTokenizer) else value
        )


def wait_for(decoder: Decoder, future: Future[None], watch: Callable[[], object] = bool) -> None:
    """`watch` is called between the steps."""
    try:
        decoder.scheduler.run(lambda: watch() or future.done())
    finally:
        future.cancel()
    with refusing_what_does_not_fit():
        future.result()


def refusing_what_does_not_fit() -> AbstractContextManager[None]:
    return if_out_of_memory("there is not enough memory for it. Cut it into shorter pieces.")
