"""From frames to words, a row at a time. Live audio and whole recordings both come through here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from speechlm.models.causal_lm.streaming.layout import Mark, StreamingLayout
from speechlm.models.causal_lm.streaming.network import StreamingLM
from speechlm.sequence.delay import EMPTY

# After the audio and the delay, this much silence lets the last word out.
TAIL_SECONDS = 1.0
# A word that the model does not end is ended for it, so that it cannot grow for ever.
MOST_WORD_TOKENS = 64
# A word is written once it has seemed this likely to be due for so many rows. One that came early
# would come twice. These and the next were chosen on AN4's validation set.
DUE_FROM, PATIENCE = 0.3, 2
# Every row of a word has a vote on its token, which loses this much of its weight with each row.
FADING = 0.15


class Written(NamedTuple):
    """A word. Times are in frames."""

    tokens: list[int]
    start: int
    end: int
    heard: int
    """How much audio the model had when it wrote the word."""
    log_prob: float


@dataclass
class _Pending:
    """The word that a stream is at."""

    start: int = 0
    end: int = 0
    tokens: list[int] = field(default_factory=list)
    log_prob: float = 0.0


class Streams:
    """Several, which go in step."""

    def __init__(
        self, model: StreamingLM, audio: str, tasks: Sequence[str], delays: Sequence[int]
    ) -> None:
        self._model, self._audio, self._delays = model, audio, delays
        self._layout = StreamingLayout(vocabulary := model.vocabulary, model.config)
        self._task_ids = np.array([vocabulary.task_row(task).item() for task in tasks])
        self._fed = np.full(len(tasks), EMPTY), np.full(len(tasks), Mark.PAUSE)
        self._banned = [vocabulary.end("text")]
        if (unknown := vocabulary.spaces["text"].unknown) is not None:
            self._banned.append(unknown)
        self._past: dict[Any, Any] = {}
        self._pending = [_Pending() for _ in tasks]
        self._votes = np.zeros((len(tasks), vocabulary.classes("text")), np.float32)
        self._due, self._heard = np.zeros(len(tasks), int), 0

    @torch.inference_mode()
    def step(self, frames: np.ndarray) -> list[Written | None]:
        """Takes a frame of each stream, and gives the word that it ends, if any."""
        ids = self._layout.rows(self._task_ids, *self._fed)
        of_marks, of_tokens = self._model.step(ids, self._audio, frames, self._past)
        of_tokens[:, self._banned] = -torch.inf
        pause, _, piece, last = of_marks.float().softmax(dim=-1).cpu().numpy().T
        votes = (1 - pause[:, None]) * of_tokens.float().softmax(dim=-1).cpu().numpy()
        self._votes = (1 - FADING) * self._votes + votes
        tokens = self._votes.argmax(axis=1)
        shares = (self._votes.max(axis=1) + 1e-30) / (self._votes.sum(axis=1) + 1e-30)
        self._due = (self._due + 1) * (piece + last > DUE_FROM)
        writes = self._due >= [1 if word.tokens else PATIENCE for word in self._pending]
        self._due[writes], self._votes[writes] = 0, 0
        waiting = np.where(pause > 0.5, Mark.PAUSE, Mark.WORD)
        marks = np.where(writes, np.where(piece > last, Mark.PIECE, Mark.LAST), waiting)
        self._fed, self._heard = (np.where(writes, tokens, EMPTY), marks), self._heard + 1
        return list(map(self._note, range(len(marks)), marks.tolist(), tokens.tolist(), shares))

    def unfinished(self, stream: int) -> Written | None:
        """Ends the word that the stream has begun to write, if it has."""
        word = self._pending[stream]
        if not word.tokens:
            return None
        self._pending[stream] = _Pending(word.end)
        start = min(word.start, word.end - 1)
        return Written(word.tokens, start, word.end, self._heard, word.log_prob)

    def _note(self, stream: int, mark: int, token: int, share: float) -> Written | None:
        word, moment = self._pending[stream], max(1, self._heard - self._delays[stream])
        if mark == Mark.PAUSE:
            word.start = word.start if word.tokens else moment
        elif mark != Mark.WORD:
            word.end = word.end if word.tokens else max(1, moment - PATIENCE + 1)
            word.tokens.append(token)
            word.log_prob += math.log(share)
        # A pause ends a word too, or it would have to wait for the next.
        is_over = mark in (Mark.LAST, Mark.PAUSE) or len(word.tokens) == MOST_WORD_TOKENS
        return self.unfinished(stream) if is_over else None
