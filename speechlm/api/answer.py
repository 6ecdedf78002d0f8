"""A request on its way through the scheduler, and what a caller gets from it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from speechlm.api.limits import why_cut_off, why_unanswered
from speechlm.config import DecodeConfig
from speechlm.devices import is_out_of_memory
from speechlm.errors import UserError
from speechlm.formats.audio import write_wav
from speechlm.generate.request import Request
from speechlm.models.decoder import Decoder
from speechlm.sequence.task import Task
from speechlm.tokenizers.base import AudioTokenizer


class Speech(NamedTuple):
    samples: np.ndarray
    """Mono float32."""
    sample_rate: int

    def save(self, path: str | os.PathLike[str]) -> None:
        write_wav(Path(path), self.samples, self.sample_rate)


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


class Details(NamedTuple):
    tokens: list[int]
    mean_log_prob: float
    temperature: float
    language: str | None
    no_speech: float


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

    def generation(self) -> Generation:
        """Waits for it."""
        request = self._request
        try:
            self._decoder.scheduler.run(self.future.done)
        finally:
            self.future.cancel()
        with refusing_what_does_not_fit():
            self.future.result()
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

    def details(self) -> Details:
        """Of a finished text."""
        request, best = self._request, self._request.outputs[-1][0]
        return Details(
            best.tokens[:, 0].tolist(),
            best.log_prob / (len(best.tokens) + 1),
            self._config.search(self._task.name, "text", is_last=True).temperature,
            request.heard_language,
            float(not len(best.tokens)) if request.no_speech is None else request.no_speech,
        )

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


@contextmanager
def refusing_what_does_not_fit() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        error.__traceback__ = None  # It would keep a long recording in memory.
        raise UserError("there is not enough memory for it. Cut it into shorter pieces.") from None
