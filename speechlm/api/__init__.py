"""The public face of a trained model."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast, overload

import numpy as np
from typeguard import typechecked

from speechlm.api.inputs import make_request
from speechlm.api.limits import longest_seconds, why_cut_off, why_unanswered
from speechlm.config import DecodeConfig
from speechlm.errors import UserError
from speechlm.formats.audio import write_wav
from speechlm.generate.request import Request
from speechlm.generate.settings import with_options
from speechlm.generate.spelling import known_letters, known_words
from speechlm.languages import known_code
from speechlm.models.decoder import Decoder
from speechlm.models.opening import open_model
from speechlm.sequence.task import ASSISTANT, Part, Task, resolve_task
from speechlm.tokenizers.base import AudioTokenizer, Tokenizer

# A file, or (samples, sample rate).
Audio = str | os.PathLike[str] | tuple[np.ndarray, int]
Result = TypeVar("Result")

# Recordings are decoded once their features take this much, however few they are.
BATCH_BYTES = 128 << 20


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


class _Options(NamedTuple):
    decode: DecodeConfig
    language: str | None
    may_cut: bool
    """The caller set the limit, and so expects an answer to be cut off there."""


class SpeechLM:
    """Keyword options such as `beam_size` and `temperature` override the config's `decode`."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._config = decoder, decoder.folder.config

    @classmethod
    @typechecked
    def from_pretrained(
        cls, directory: str | os.PathLike[str], *, device: str | None = None
    ) -> "SpeechLM":
        """Open an exported model/ folder, stage 9's archive, or a Whisper by hub name or folder.

        It runs on an accelerator if there is one.
        """
        return cls(open_model(os.fspath(directory), device))

    @property
    def tasks(self) -> list[str]:
        return list(self._decoder.vocabulary.tasks)

    @property
    def languages(self) -> list[str]:
        """The codes that the option `language` takes; empty unless the model is a Whisper."""
        return self._decoder.languages

    @property
    def speakers(self) -> list[str]:
        """The names that `speak` takes."""
        return [name for one in self._tts_tokenizers("label") for name in one.labels]

    @property
    def max_seconds(self) -> dict[str, float]:
        """Roughly the longest recording for `asr` and speech for `tts`, if there is a limit."""
        limits = {}
        for task in (self._task(name) for name in ("asr", "tts") if name in self.tasks):
            for part in [part for part in task.parts if part.modality == "audio"][-1:]:
                limits[task.name] = longest_seconds(self._decoder, task, part)
        return {name: seconds for name, seconds in limits.items() if seconds < math.inf}

    @property
    def example_text(self) -> str | None:
        """A few words that `speak` can read, if its tokenizer holds whole ones."""
        words = [word for one in self._tts_tokenizers("text") for word in known_words(one)]
        return " ".join(sorted(words, key=len, reverse=True)[:2]) or None

    @property
    def alphabet(self) -> str:
        """The letters that `speak` can read."""
        return "".join(map(known_letters, self._tts_tokenizers("text")))

    def load_tokenizers(self) -> None:
        """Now, and not each on its first use."""
        for name in self._decoder.vocabulary.spaces:
            self._decoder.tokenizer(name)

    @overload
    def transcribe(self, audio: Audio, **options: Any) -> str: ...

    @overload
    def transcribe(self, audio: list[Audio], **options: Any) -> list[str]: ...

    @typechecked
    def transcribe(self, audio: Audio | list[Audio], **options: Any) -> str | list[str]:
        """The words in one recording, or in each of a list."""
        clips, texts = audio if isinstance(audio, list) else [audio], []
        for number, text in enumerate(self.transcribe_each(clips, **options), 1):
            if isinstance(text, UserError):
                if len(clips) > 1:
                    text.args = (f"input {number}: {text}",)
                raise text
            texts.append(text)
        return texts if isinstance(audio, list) else texts[0]

    def transcribe_each(self, clips: Iterable[Audio], **options: Any) -> Iterator[str | UserError]:
        """For each recording its words, or why it has none: a bad one costs the others nothing."""
        task = self._task("asr")
        chosen = self._options(task, task.targets[-1], options)
        batch: list[Request | UserError] = []
        size = 0
        for clip in clips:
            batch.append(_attempt(partial(make_request, self._decoder, task, [clip])))
            size += batch[-1].segments[0].tokens.nbytes if isinstance(batch[-1], Request) else 0
            if len(batch) == chosen.decode.batch_size or size > BATCH_BYTES:
                yield from self._transcribe_batch(task, batch, chosen)
                batch, size = [], 0
        yield from self._transcribe_batch(task, batch, chosen)

    @typechecked
    def speak(
        self,
        text: str,
        *,
        speaker: str | None = None,
        prompt: Audio | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> Speech:
        """Say `text` as a speaker of the training data, or in the voice of a recording."""
        if speaker is not None and prompt is not None:
            raise UserError("give a speaker or a voice prompt, not both.")
        task = self._task("tts" if prompt is None else "tts_prompt")
        conditions = task.conditions
        if speaker is not None and not any(part.modality == "label" for part in conditions):
            raise UserError("this model was trained without speaker names; leave the speaker out.")
        values = {"text": text, "label": speaker, "audio": prompt}
        inputs = [values[part.modality] for part in conditions]
        chosen = self._options(task, task.targets[-1], options)
        request = self._answer(task, chosen, inputs, seed=seed)
        return cast(Speech, self._whole(task, request, chosen))

    @typechecked
    def generate(
        self,
        task: str,
        *conditions: Any,
        start: Any = None,
        reply: str = "text",
        seed: int | None = None,
        **options: Any,
    ) -> Generation:
        """Run any task that the model was trained on. An answer may come back `cut_off`.

        Args:
            conditions: Text, a label or audio for each of the task's conditions, in order. For a
                dialogue, one list of (role, "text" or "audio", content).
            start: Text or audio with which the output begins, to be continued. For a masked
                LM, the whole text, with [MASK] for each token to fill in.
            reply: For a dialogue, "text" or "audio".
        """
        resolved = self._task(task)
        last = resolved.turn(ASSISTANT, reply) if resolved.is_dialogue else resolved.targets[-1]
        if reply not in ("text", last.modality):
            raise UserError(f"only a dialogue has a choice of reply, and {task} is none.")
        chosen = self._options(resolved, last, options)
        request = self._answer(resolved, chosen, conditions, start=start, reply=reply, seed=seed)
        return self._generation(resolved, request)

    def _task(self, name: str) -> Task:
        if name not in self.tasks:
            raise UserError(
                f"this model was not trained on {name}, only on {', '.join(self.tasks)}. "
                "Add the task to data.mix and train again."
            )
        return resolve_task(name, self._config)

    def _tts_tokenizers(self, modality: str) -> list[Tokenizer]:
        """Of the first such condition of `tts`, if there is one."""
        conditions = self._task("tts").conditions if "tts" in self.tasks else ()
        names = [part.tokenizer for part in conditions if part.modality == modality]
        return [self._decoder.tokenizer(name) for name in names[:1]]

    def _options(self, task: Task, last: Part, options: dict[str, Any]) -> _Options:
        options = dict(options)
        if (language := options.pop("language", None)) is not None:
            if not self.languages:
                raise UserError("only a Whisper model takes a language; leave it out.")
            language = known_code(language, self.languages)
        decode = with_options(self._config, task, last.modality, options)
        return _Options(decode, language, options.get("max_frames") is not None)

    def _run(self, task: Task, requests: list[Request], options: _Options) -> list[Request]:
        requests = [replace(one, language=options.language, outputs=[]) for one in requests]
        self._decoder.generate(task, requests, options.decode)
        return requests

    def _answer(
        self, task: Task, options: _Options, conditions: Sequence[Any], **more: Any
    ) -> Request:
        def work() -> Request:
            request = make_request(self._decoder, task, conditions, **more)
            return self._run(task, [request], options)[0]

        result = _attempt(work)
        if isinstance(result, UserError):
            raise result
        return result

    def _transcribe_batch(
        self, task: Task, batch: list[Request | UserError], options: _Options
    ) -> Iterator[str | UserError]:
        requests = [replace(one, retries_loops=True) for one in batch if isinstance(one, Request)]
        answered = _attempt(partial(self._run, task, requests, options))
        for one in batch:
            if isinstance(one, UserError):
                yield one
            elif not isinstance(answered, UserError):
                yield cast(str, _attempt(partial(self._whole, task, answered.pop(0), options)))
            elif len(requests) == 1:
                yield answered
            else:
                yield from self._transcribe_batch(task, [one], options)

    def _generation(self, task: Task, request: Request) -> Generation:
        if request.problem:
            raise UserError(why_unanswered(self._decoder, task, request))
        decoded = [
            [(self._decode(name, found.tokens), found.score) for found in hypotheses]
            for name, hypotheses in zip(request.targets, request.outputs, strict=True)
        ]
        cut_off = any(hypotheses[0].cut_off for hypotheses in request.outputs)
        return Generation(tuple(d[0][0] for d in decoded), tuple(decoded[-1]), cut_off)

    def _whole(self, task: Task, request: Request, options: _Options) -> str | Speech:
        """The output, for a caller who does not see `cut_off`."""
        result = self._generation(task, request)
        if not result.cut_off or options.may_cut:
            return result.output
        why = why_cut_off(self._decoder, task, request, options.decode)
        error = CutOff(f"the answer was cut off: {why}")
        error.output = result.output
        raise error

    def _decode(self, name: str, tokens: np.ndarray) -> str | Speech:
        tokenizer = self._decoder.tokenizer(name)
        value = tokenizer.decode(tokens)
        return (
            Speech(value, tokenizer.sample_rate) if isinstance(tokenizer, AudioTokenizer) else value
        )


def _attempt(work: Callable[[], Result]) -> Result | UserError:
    """An error comes without its traceback, which would keep a long recording in memory."""
    try:
        return work()
    except UserError as error:
        return error.with_traceback(None)
    except (MemoryError, RuntimeError) as error:
        # torch has no class of its own for a CPU's memory.
        if isinstance(error, RuntimeError) and not re.search("memory|bad_alloc", str(error)):
            raise
    return UserError("there is not enough memory for it. Cut it into shorter pieces.")
