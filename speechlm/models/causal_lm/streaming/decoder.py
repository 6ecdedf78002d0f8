"""A streaming model's decoder. A whole recording is heard as live audio would be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from speechlm.config import DecodeConfig
from speechlm.formats.transcript import Word
from speechlm.generate.hypothesis import Bounds, Hypothesis, scored
from speechlm.generate.output import Head, Job, Output, Predictor
from speechlm.generate.request import NO_WORDS, Request
from speechlm.models.causal_lm.streaming.listening import FrameRecognizer
from speechlm.models.causal_lm.streaming.network import StreamingLM
from speechlm.models.causal_lm.streaming.streams import TAIL_SECONDS, Streams, Written
from speechlm.models.causal_lm.streaming.words import Speller
from speechlm.models.decoder import Decoder
from speechlm.sequence.builder import Segment
from speechlm.sequence.task import Task
from speechlm.tokenizers.types.log_mel import SILENCE, LogMelTokenizer


@dataclass
class _Recording:
    task: str
    audio: Segment
    delay: int
    rows: int
    """With the silence after it."""
    written: list[Written] = field(default_factory=list)


class StreamingPredictor(Predictor):
    prefill_size = 1 << 16

    def __init__(self, model: StreamingLM) -> None:
        self._model = model

    def fits(self, outputs: Sequence[Output]) -> bool:
        return len({output.prompts[0].audio.tokenizer for output in outputs}) == 1

    def add(
        self, new: Sequence[Output], running: Sequence[Output]
    ) -> dict[Output, list[Hypothesis]]:
        """Fills in each recording's `written`."""
        batch: list[_Recording] = [output.prompts[0] for output in new]
        tasks, delays = [one.task for one in batch], [one.delay for one in batch]
        streams = Streams(self._model, batch[0].audio.tokenizer, tasks, delays)
        silence = np.full(batch[0].audio.tokens.shape[1], SILENCE, np.float32)
        clips, found = [one.audio.tokens for one in batch], [list[Written]() for _ in batch]
        for row in range(max(one.rows for one in batch)):
            frames = np.stack([clip[row] if row < len(clip) else silence for clip in clips])
            for number, word in enumerate(streams.step(frames)):
                if row + 1 == batch[number].rows:
                    word = word or streams.unfinished(number)
                if word and row < batch[number].rows:
                    found[number].append(word)
        for recording, written in zip(batch, found, strict=True):
            recording.written = written
        return {output: [NO_WORDS] for output in new}


class StreamingDecoder(Decoder):
    model: StreamingLM
    predictor_class = StreamingPredictor
    can_listen = True

    @property
    def times_tokens(self) -> bool:
        return True

    def clip_seconds(self, task: Task) -> None:
        """Any length is as good as another."""

    def listen(self, task: Task) -> FrameRecognizer:
        audio = task.conditions[0].tokenizer
        tokenizer, (delay, tail) = self.tokenizer(audio), self._delay_and_tail(task)
        assert isinstance(tokenizer, LogMelTokenizer)
        streams = Streams(self.model, audio, [task.name], [delay])
        return FrameRecognizer(streams, tokenizer, self._speller(task), tail)

    def answer(self, task: Task, request: Request, config: DecodeConfig) -> Job:
        if request.given is not None:
            request.problem = "a streaming model takes no start for its text"
            return
        [audio], (delay, tail) = request.segments, self._delay_and_tail(task)
        recording = _Recording(task.name, audio, delay, len(audio.tokens) + tail)
        output = Output(
            prompts=[recording],
            size=recording.rows,
            head=Head("text", self.vocabulary.end("text")),
            bounds=Bounds(0, recording.rows, NO_WORDS.tokens),
            search=config.search(task.name, "text", is_last=True),
            seed=request.seed,
        )
        yield [output]
        speller = self._speller(task)
        seconds = len(audio.tokens) / speller.frame_rate
        words: list[Word] = []
        for written in recording.written:
            words += (own := speller.words(written, seconds))
            request.emitted += [written.heard / speller.frame_rate] * len(own)
        request.words = words
        # Spelt anew, since the tokens that it wrote do not tell where it ended its words.
        tokens = self.tokenizer("text").encode(" ".join(word.word for word in words))
        log_prob = sum(written.log_prob for written in recording.written)
        request.outputs = [[scored(tokens, log_prob, False, output.search)]]

    def measure(self, request: Request, reference: Callable[[], np.ndarray]) -> dict[str, str]:
        pairs = zip(request.words or (), request.emitted, strict=True)
        return {"emitted": " ".join(f"{word.word} {seconds:.3f}" for word, seconds in pairs)}

    def token_losses(self, task: Task, request: Request, text: Segment) -> None:
        """A text has no likelihood without its words' times."""

    def _speller(self, task: Task) -> Speller:
        rate = self.vocabulary.spaces[task.conditions[0].tokenizer].frame_rate
        assert rate
        return Speller(self.tokenizer("text"), rate)

    def _delay_and_tail(self, task: Task) -> tuple[int, int]:
        """In frames. The tail is the silence that is heard after the audio."""
        rate, settings = self._speller(task).frame_rate, self.folder.config.tasks[task.name]
        assert settings.streaming
        delay = settings.streaming.delay_frames(rate)
        return delay, delay + round(TAIL_SECONDS * rate)
