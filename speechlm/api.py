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

from speechlm.config import DecodeConfig, SearchConfig, from_plain, to_plain
from speechlm.errors import UserError, suggest
from speechlm.formats.audio import load_audio_file, to_mono_at, write_wav
from speechlm.generate.request import TOO_LONG, Request
from speechlm.generate.search import is_loop
from speechlm.generate.settings import unused
from speechlm.generate.spelling import encode_text, known_letters, known_words
from speechlm.languages import known_code
from speechlm.models.decoder import Decoder
from speechlm.models.opening import open_model
from speechlm.sequence.builder import Segment
from speechlm.sequence.task import ASSISTANT, Part, Task, resolve_task
from speechlm.tokenizers.base import AudioTokenizer

# A file, or (samples, sample rate).
Audio = str | os.PathLike[str] | tuple[np.ndarray, int]
Result = TypeVar("Result")

# Recordings are decoded once their features take this much, however few they are.
BATCH_BYTES = 128 << 20
# One this many times too long is refused before an encoder sees it. A tokenizer that merges
# repeats has only a rough frame rate.
FAR_TOO_LONG = 4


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
        conditions = self._task("tts").conditions if "tts" in self.tasks else ()
        tokenizers = (self._decoder.tokenizer(part.tokenizer) for part in conditions)
        return next((list(one.labels) for one in tokenizers if one.labels), [])

    @property
    def max_seconds(self) -> dict[str, float]:
        """Roughly the longest recording for `asr` and speech for `tts`, if there is a limit."""
        limits = {}
        for task in (self._task(name) for name in ("asr", "tts") if name in self.tasks):
            for part in [part for part in task.parts if part.modality == "audio"][-1:]:
                limits[task.name] = self._longest(task, part)
        return {name: seconds for name, seconds in limits.items() if seconds < math.inf}

    @property
    def example_text(self) -> str | None:
        """A few words that `speak` can read, if its tokenizer holds whole ones."""
        words = [word for one in self._text_readers() for word in known_words(one)]
        return " ".join(sorted(words, key=len, reverse=True)[:2]) or None

    @property
    def alphabet(self) -> str:
        """The letters that `speak` can read."""
        return "".join(map(known_letters, self._text_readers()))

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
            batch.append(_attempt(partial(self._request, task, [clip])))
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
        name = "tts" if prompt is None else "tts_prompt"
        conditions = self._task(name).conditions
        if speaker is not None and not any(part.modality == "label" for part in conditions):
            raise UserError("this model was trained without speaker names; leave the speaker out.")
        values = {"text": text, "label": speaker, "audio": prompt}
        inputs = [values[part.modality] for part in conditions]
        task = self._task(name)
        chosen = self._options(task, task.targets[-1], options)
        return cast(
            Speech, self._whole(task, self._answer(task, chosen, inputs, seed=seed), chosen)
        )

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

    def _text_readers(self) -> list[Any]:
        conditions = self._task("tts").conditions if "tts" in self.tasks else ()
        return [self._decoder.tokenizer(p.tokenizer) for p in conditions if p.modality == "text"][
            :1
        ]

    def _options(self, task: Task, last: Part, options: dict[str, Any]) -> _Options:
        decode, options = self._config.decode, dict(options)
        if (language := options.pop("language", None)) is not None:
            if not self.languages:
                raise UserError("only a Whisper model takes a language; leave it out.")
            language = known_code(language, self.languages)
        if options:
            stored = to_plain(decode.search(task.name, last.modality, is_last=True))
            # What is asked for wins over a stored setting that it cannot go with.
            if options.get("temperature") == 0 or options.get("beam_size", 1) > 1:
                stored |= {"temperature": 0, "top_k": None, "top_p": 1}
            if options.get("temperature"):
                stored["beam_size"] = 1
            stored["nbest"] = max(1, min(stored["nbest"], (stored | options)["beam_size"]))
            search = from_plain(SearchConfig, stored | options)
            for key, reason in unused(self._config, task, last.modality).items():
                if key in options and getattr(search, key) != getattr(SearchConfig(), key):
                    raise UserError(f"{key} would be ignored: {reason}. Leave it out.")
            # Through the whole config, which checks that the model supports them.
            decode = replace(self._config, decode=replace(decode, tasks={task.name: search})).decode
        return _Options(decode, language, options.get("max_frames") is not None)

    def _request(
        self,
        task: Task,
        conditions: Sequence[Any],
        start: Any = None,
        reply: str = "text",
        seed: int | None = None,
    ) -> Request:
        wanted = ["the turns"] if task.is_dialogue else [part.table for part in task.conditions]
        if len(conditions) != len(wanted):
            raise UserError(
                f"{task.name} takes {len(wanted)} input(s) ({', '.join(wanted) or 'none'}), "
                f"not {len(conditions)}."
            )
        if seed is not None and seed < 0:
            raise UserError(f"the seed is {seed}; set it to 0 or more.")
        if task.is_dialogue:
            inputs = [(task.turn(role, kind), value) for role, kind, value in conditions[0]]
            targets: Sequence[Part] = [task.turn(ASSISTANT, reply)]
        else:
            inputs, targets = list(zip(task.conditions, conditions, strict=True)), task.targets
        return Request(
            [Segment(part.tokenizer, part.role, self._encode(task, part, x)) for part, x in inputs],
            [part.tokenizer for part in targets],
            seed=[self._config.decode.seed if seed is None else seed],
            given=None if start is None else self._encode_start(task, targets[-1], start),
        )

    def _encode_start(self, task: Task, part: Part, start: Any) -> np.ndarray:
        if part.modality == "text":
            return self._decoder.encode_start(start, part.tokenizer)
        return self._encode(task, part, start)

    def _encode(self, task: Task, part: Part, value: Any) -> np.ndarray:
        tokenizer = self._decoder.tokenizer(part.tokenizer)
        if isinstance(tokenizer, AudioTokenizer):
            if isinstance(value, tuple):
                samples = _from_array(*value, wanted_rate=tokenizer.sample_rate)
            else:
                samples = load_audio_file(value, tokenizer.sample_rate)
            seconds = len(samples) / tokenizer.sample_rate
            if seconds > FAR_TOO_LONG * self._longest(task, part):
                raise UserError(self._too_long(task, part, seconds))
            return tokenizer.encode(samples)
        if tokenizer.labels:
            value = tokenizer.labels[0] if value is None else value
            if value not in tokenizer.labels:
                raise UserError(
                    f"the model knows no {value!r} in {part.table}. "
                    f"{suggest(str(value), tokenizer.labels)}"
                )
            return tokenizer.encode(value)
        if part.modality == "label":  # Whisper's language; with none, it is identified.
            return tokenizer.encode("" if value is None else known_code(value, self.languages))
        return encode_text(tokenizer, value)

    def _longest(self, task: Task, part: Part) -> float:
        """The seconds of `part` that fit the context beside a usual rest of the example."""
        space, last = self._decoder.vocabulary.spaces[part.tokenizer], task.targets[-1].tokenizer
        if not space.frame_rate or (frames := self._decoder.room(task, [], last)) == math.inf:
            return math.inf
        ratio = self._decoder.folder.length_ratios.get(task.name, {}).get(last) or 1
        frames /= 1 + min(1, 1 / ratio if part.role == ASSISTANT else ratio)
        return min(frames, space.max_frames or math.inf) / space.frame_rate

    def _too_long(self, task: Task, part: Part, seconds: float) -> str:
        longest = self._longest(task, part)
        fit = f"about {longest:.1f} s fit with" if longest < seconds else "leaves no room for"
        return (
            f"the recording is too long for the model: it lasts {seconds:.1f} s, and {fit} the "
            f"answer (model.max_length is {self._decoder.context}). Cut it into shorter pieces."
        )

    def _run(self, task: Task, requests: list[Request], options: _Options) -> list[Request]:
        requests = [replace(one, language=options.language, outputs=[]) for one in requests]
        self._decoder.generate(task, requests, options.decode)
        return requests

    def _answer(
        self, task: Task, options: _Options, conditions: Sequence[Any], **more: Any
    ) -> Request:
        result = _attempt(
            lambda: self._run(task, [self._request(task, conditions, **more)], options)
        )
        if isinstance(result, UserError):
            raise result
        return result[0]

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
            advice = (
                self._less_input(task, request) if request.problem.startswith(TOO_LONG) else None
            )
            raise UserError(advice or f"{request.problem}.")
        decoded = [
            [(self._decode(name, found.tokens), found.score) for found in hypotheses]
            for name, hypotheses in zip(request.targets, request.outputs, strict=True)
        ]
        cut_off = any(hypotheses[0].cut_off for hypotheses in request.outputs)
        return Generation(tuple(d[0][0] for d in decoded), tuple(decoded[-1]), cut_off)

    def _whole(self, task: Task, request: Request, options: _Options) -> str | Speech:
        """The output, for a caller who does not see `cut_off`."""
        result, last = self._generation(task, request), task.targets[-1]
        if not result.cut_off or options.may_cut:
            return result.output
        tokens = request.outputs[-1][0].tokens
        is_full = len(tokens) >= self._decoder.room(task, request.history()[:-1], last.tokenizer)
        if is_full:
            why = self._less_input(task, request) or "the model's context is full."
        elif limit := options.decode.search(task.name, last.modality, is_last=True).max_frames:
            why = f"the model's `decode` settings have max_frames at {limit}. Raise it."
        elif last.modality == "audio":
            why = "the model did not stop speaking. Try another seed, or less text at a time."
        else:
            fault = "kept repeating itself" if is_loop(tokens) else "did not stop"
            why = f"the model {fault}. Try another beam size, or shorter pieces."
        error = CutOff(f"the answer was cut off: {why}")
        error.output = result.output
        raise error

    def _less_input(self, task: Task, request: Request) -> str | None:
        """In seconds, what leaves the answer no room; None if no audio is to blame."""
        if task.is_dialogue or request.given is not None:
            return None
        last = task.targets[-1]
        part, segment = max(
            zip(task.conditions, request.segments, strict=True),
            key=lambda pair: len(pair[1].tokens),
            default=(last, None),
        )
        if segment and (rate := self._decoder.vocabulary.spaces[part.tokenizer].frame_rate):
            return self._too_long(task, part, len(segment.tokens) / rate)
        if segment and last.modality == "audio":
            return (
                f"the text is too long: this model makes about {self._longest(task, last):.1f} s "
                "of speech at most. Give it less text at a time."
            )
        return None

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


def _from_array(samples: np.ndarray, rate: int, *, wanted_rate: int) -> np.ndarray:
    if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
        samples = samples.T
    if samples.size == 0 or samples.ndim > 2 or not np.isfinite(samples).all():
        raise UserError("audio must be finite (samples,) or (samples, channels), and not empty.")
    if rate <= 0:
        raise UserError(f"the sample rate is {rate}; give that of the samples, such as 16000.")
    return to_mono_at(samples, rate, wanted_rate)
