"""A recording's way through the scheduler: its pieces, a batch at a time, and their words."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from speechlm.api.answer import CutOff, wait_for
from speechlm.api.limits import why_cut_off, why_unanswered
from speechlm.api.recording import Recording, Span
from speechlm.config import DecodeConfig
from speechlm.errors import UserError
from speechlm.formats.matching import agreement, letters
from speechlm.formats.transcript import Segment, Transcript, Word, join_words, split_words
from speechlm.generate.output import Job
from speechlm.generate.request import Request
from speechlm.progress import Progress

# The audio whose pieces are in memory together.
BATCH_SECONDS, ACCELERATOR_BATCH_SECONDS = 240, 1920
PROGRESS_FROM_SECONDS = 60
# So much speech after a piece's last word is decoded too.
LEFT_OVER_SECONDS = 1.0
# If its text is so like the end of the piece's, it was decoded already.
REPEAT_AGREEMENT = 0.7


class Details(NamedTuple):
    tokens: list[int]
    mean_log_prob: float
    temperature: float
    language: str | None
    no_speech: float


class _Piece(NamedTuple):
    start: float
    text: str
    words: list[Word]
    details: Details
    why_cut_off: str | None


class Transcription:
    """Making one submits it. Cancelling its `future` drops it."""

    def __init__(
        self,
        recording: Recording,
        config: DecodeConfig,
        timed: bool = False,
        may_cut: bool = False,
        on_progress: Callable[[], object] | None = None,
        split: Callable[[str], list[str]] = split_words,
    ) -> None:
        """With `may_cut`, the caller set the limit, and expects each piece to be cut off there."""
        self.recording, self.seconds, self.input_bytes = (
            recording,
            recording.seconds,
            recording.bytes,
        )
        self._decoder, self._task, self._config = recording.decoder, recording.task, config
        self._timed, self._may_cut, self._on_progress = timed, may_cut, on_progress
        self._split = split
        self._tokenizer = self._decoder.tokenizer(self._task.targets[-1].tokenizer)
        self._done: dict[int, list[_Piece]] = {}
        """By the number of a piece: it, and those that took up where the model left off."""
        self._growing: dict[int, np.ndarray] = {}
        self._written: set[int] = set()
        self.future = self._decoder.scheduler.submit(self._job(), config.batch_size)

    @property
    def seconds_done(self) -> float:
        pieces, done = self.recording.pieces, len(self._written)
        return pieces[done][0] if done < len(pieces) else self.seconds

    def text_so_far(self) -> str:
        """A letter of several tokens is left out until it is whole."""
        texts: list[str] = []
        for number in count():
            if number not in self._done:
                break
            texts += [piece.text for piece in self._done[number]]
        if (tokens := self._growing.get(number)) is not None:
            texts.append(self._tokenizer.decode(tokens).rstrip("\ufffd"))
        return join_words(texts)

    def whole(self) -> str:
        return self.transcript().text

    def transcript(self) -> Transcript:
        """Waits for it. It has words and segments only if it is `timed`."""
        transcript = self.as_far_as_it_goes()
        cut = next((piece for piece in self._pieces if piece.why_cut_off), None)
        if cut is None or self._may_cut:
            return transcript
        error = CutOff(f"the answer was cut off{self._place(cut.start)}: {cut.why_cut_off}")
        error.output = transcript.text
        # One piece that loops is no reason to lose an hour of others.
        error.transcript = transcript if len(self._pieces) > 1 or self._decoder.languages else None
        raise error

    def as_far_as_it_goes(self) -> Transcript:
        """Like `transcript`, but a piece that was cut off is no error."""
        if self.seconds < PROGRESS_FROM_SECONDS or self.future.done():
            wait_for(self._decoder, self.future)
        else:
            with Progress("Transcribing", round(self.seconds), "s") as progress:

                def show() -> None:
                    progress.advance(max(0, round(self.seconds_done) - progress.done))

                wait_for(self._decoder, self.future, show)
        sizes: Counter[str | None] = Counter()
        for piece in self._pieces:
            sizes[piece.details.language] += len(piece.text)
        text = join_words([piece.text for piece in self._pieces])
        words = [word for piece in self._pieces for word in piece.words if self._timed]
        language = max(sizes, key=sizes.__getitem__, default=None)
        return Transcript(text, words, round(self.seconds, 3), language)

    def details(self, segment: Segment) -> Details:
        """Its own tokens, and what is known of the piece in which it begins."""
        place = bisect_right(self._pieces, segment.start, key=lambda piece: piece.start)
        tokens = self._tokenizer.encode(segment.text)[:, 0].tolist()
        return self._pieces[place - 1].details._replace(tokens=tokens)

    @cached_property
    def _pieces(self) -> list[_Piece]:
        return [piece for number in sorted(self._done) for piece in self._done[number]]

    def _job(self) -> Job:
        for spans in self._batches():
            yield from _together(
                [self._decode(*pair) for pair in enumerate(spans, len(self._done))]
            )

    def _decode(self, number: int, span: Span) -> Job:
        """A model may end its text a sentence early. Where its words' times tell, it goes on."""
        is_cut = span != (0, self.seconds) and self._task.name == "asr"
        goes_on, pieces = is_cut and self._decoder.times_tokens, list[_Piece]()
        while True:
            request = self.recording.request(span)
            request.retries_loops, request.keeps_encoding = True, self._timed or goes_on
            request.seed = [*request.seed, number] if number else request.seed
            if not pieces and (self._on_progress or self.seconds >= PROGRESS_FROM_SECONDS):
                request.on_tokens = partial(self._keep, number)
            yield from self._decoder.answer(self._task, request, self._config)
            piece = self._finished(span, request, self._timed or goes_on)
            if pieces and (piece.why_cut_off or _repeats(pieces[-1].text, piece.text)):
                break
            pieces.append(piece)
            if not goes_on or not piece.words or piece.why_cut_off:
                break
            rest = max(piece.words[-1].end, span[0] + LEFT_OVER_SECONDS), span[1]
            if self.recording.spoken(*rest) < LEFT_OVER_SECONDS:
                break
            span = rest
        self._done[number] = pieces
        self._keep(number, request.outputs[-1][0].tokens, True)

    def _batches(self) -> Iterator[list[Span]]:
        is_cpu = self._decoder.model.device.type == "cpu"
        most = BATCH_SECONDS if is_cpu else ACCELERATOR_BATCH_SECONDS
        batch, seconds = [], 0.0
        for start, end in self.recording.pieces:
            batch.append((start, end))
            seconds += end - start
            if seconds >= most or len(batch) == self._config.batch_size:
                yield batch
                batch, seconds = [], 0.0
        if batch:
            yield batch

    def _finished(self, span: Span, request: Request, timed: bool) -> _Piece:
        decoder, task = self._decoder, self._task
        if request.problem:
            raise UserError(why_unanswered(decoder, task, request))
        best = request.outputs[-1][0]
        text, words = self._tokenizer.decode(best.tokens), []
        if timed and request.words is not None:
            moved = ((word, span[0] + start, span[0] + end) for word, start, end in request.words)
            words = [Word(word, round(start, 3), round(end, 3)) for word, start, end in moved]
        elif timed:
            words = self.recording.timed(span, request, self._split(text))
        details = Details(
            [],
            best.log_prob / (len(best.tokens) + 1),
            self._config.search(task.name, "text", is_last=True).temperature,
            request.heard_language,
            float(not text) if request.no_speech is None else request.no_speech,
        )
        is_cut = any(hypotheses[0].cut_off for hypotheses in request.outputs)
        why = why_cut_off(decoder, task, request, self._config) if is_cut else None
        return _Piece(span[0], text, words, details, why)

    def _keep(self, number: int, tokens: np.ndarray, is_whole: bool) -> None:
        self._growing[number] = tokens
        if is_whole:
            self._written.add(number)
        if self._on_progress:
            self._on_progress()

    def _place(self, seconds: float) -> str:
        return f" in the piece from {seconds:.0f} s" if len(self.recording.pieces) > 1 else ""


def _repeats(before: str, text: str) -> bool:
    own = letters(text)
    return not own or agreement(letters(before)[-len(own) :], own) >= REPEAT_AGREEMENT


def _together(jobs: Sequence[Job]) -> Job:
    """One job that asks at once for what each of them needs next."""
    found: dict[Job, list | None] = dict.fromkeys(jobs)
    while True:
        asked = {}
        for job, hypotheses in found.items():
            with suppress(StopIteration):
                asked[job] = next(job) if hypotheses is None else job.send(hypotheses)
        if not asked:
            return
        answers = iter((yield [output for outputs in asked.values() for output in outputs]))
        found = {job: list(islice(answers, len(outputs))) for job, outputs in asked.items()}
