"""The public face of a trained model."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast, overload

import numpy as np
from typeguard import typechecked

from speechlm.config import DecodeConfig, SearchConfig, from_plain, to_plain
from speechlm.errors import UserError, suggest
from speechlm.formats.audio import load_audio_file, to_mono_at, write_wav
from speechlm.inference.decoder import Decoder, Request
from speechlm.inference.opening import open_model
from speechlm.sequence.builder import Segment
from speechlm.sequence.layouts import MaskedLayout, WhisperLayout
from speechlm.sequence.task import ASSISTANT, Part, Task, resolve_task
from speechlm.tokenizers.base import AudioTokenizer
from speechlm.tokenizers.text import LabelTokenizer

logger = logging.getLogger(__name__)

# A file, or (samples, sample rate).
Audio = str | os.PathLike[str] | tuple[np.ndarray, int]
SENTENCE_MARKS = '.,;:!?"“”…'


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
        layout = self._decoder.layout
        return list(layout.languages or ["en"]) if isinstance(layout, WhisperLayout) else []

    @property
    def speakers(self) -> list[str]:
        """The names that `speak` takes."""
        conditions = self._task("tts").conditions if "tts" in self.tasks else ()
        tokenizers = (self._decoder.tokenizer(part.tokenizer) for part in conditions)
        return next((list(one.labels) for one in tokenizers if isinstance(one, LabelTokenizer)), [])

    @overload
    def transcribe(self, audio: Audio, **options: Any) -> str: ...

    @overload
    def transcribe(self, audio: list[Audio], **options: Any) -> list[str]: ...

    @typechecked
    def transcribe(self, audio: Audio | list[Audio], **options: Any) -> str | list[str]:
        """The words in one recording, or in each of a list."""
        clips = audio if isinstance(audio, list) else [audio]
        task = self._task("asr")
        results = self._run(task, [self._request(task, [clip]) for clip in clips], options)
        texts = [cast(str, result.output) for result in results]
        return texts if isinstance(audio, list) else texts[0]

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
        return cast(Speech, self.generate(name, *inputs, seed=seed, **options).output)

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
        """Run any task that the model was trained on.

        Args:
            conditions: Text, a label or audio for each of the task's conditions, in order. For a
                dialogue, one list of (role, "text" or "audio", content).
            start: Text or audio with which the output begins, to be continued. For a masked
                LM, the whole text, with [MASK] for each token to fill in.
            reply: For a dialogue, "text" or "audio".
        """
        resolved = self._task(task)
        request = self._request(resolved, conditions, start, reply, seed)
        return self._run(resolved, [request], options)[0]

    def _task(self, name: str) -> Task:
        if name not in self.tasks:
            raise UserError(
                f"this model was not trained on {name}, only on {', '.join(self.tasks)}. "
                "Add the task to data.mix and train again."
            )
        return resolve_task(name, self._config)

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
            [Segment(part.tokenizer, part.role, self._encode(part, x)) for part, x in inputs],
            [part.tokenizer for part in targets],
            seed=[self._config.decode.seed if seed is None else seed],
            given=None if start is None else self._encode_start(targets[-1], start),
        )

    def _encode_start(self, part: Part, start: Any) -> np.ndarray:
        if not isinstance(self._decoder.layout, MaskedLayout):
            return self._encode(part, start)
        tokenizer = self._decoder.tokenizer(part.tokenizer)
        mask = np.array([[tokenizer.space.specials["mask"]]])
        pieces = [(mask, tokenizer.encode(text)) for text in start.split("[MASK]")]
        return np.concatenate([tokens for pair in pieces for tokens in pair][1:]).astype(np.int64)

    def _encode(self, part: Part, value: Any) -> np.ndarray:
        tokenizer = self._decoder.tokenizer(part.tokenizer)
        if isinstance(tokenizer, AudioTokenizer):
            if isinstance(value, tuple):
                return tokenizer.encode(_from_array(*value, wanted_rate=tokenizer.sample_rate))
            return tokenizer.encode(load_audio_file(value, tokenizer.sample_rate))
        if isinstance(tokenizer, LabelTokenizer):
            value = tokenizer.labels[0] if value is None else value
            if value not in tokenizer.labels:
                raise UserError(
                    f"the model knows no {value!r} in {part.table}. "
                    f"{suggest(str(value), tokenizer.labels)}"
                )
        unknown = tokenizer.space.unknown
        # Most corpora are in one letter case and unpunctuated, which a user need not know.
        bare = " ".join(word.strip(SENTENCE_MARKS) for word in value.split())
        spellings = [
            s for text in (value, bare) for s in (text, text.lower(), text.upper()) if s.strip()
        ]
        value = min(
            spellings, key=lambda text: (tokenizer.encode(text) == unknown).sum(), default=""
        )
        tokens = tokenizer.encode(value)
        if len(tokens) == 0:
            raise UserError("the text is empty.")
        if (tokens == unknown).any():
            words = [word for word in value.split() if (tokenizer.encode(word) == unknown).any()]
            message = f"the training text had nothing like {', '.join(map(repr, words))}"
            if len(words) == len(value.split()):
                raise UserError(f"{message}. Write as its transcripts do.")
            logger.warning(f"{message}; the model cannot read that part.")
        return tokens

    def _run(self, task: Task, requests: list[Request], options: dict) -> list[Generation]:
        if (language := options.pop("language", None)) is not None:
            if not isinstance(self._decoder.layout, WhisperLayout):
                raise UserError("only a Whisper model takes a language; leave it out.")
            self._decoder.layout.language_token(language)
            requests = [replace(request, language=language) for request in requests]
        self._decoder.generate(task, requests, self._decode_config(task, requests, options))
        results = []
        for number, request in enumerate(requests, 1):
            if request.problem:
                raise UserError(f"input {number}: {request.problem}.")
            decoded = [
                [(self._decode(name, found.tokens), found.score) for found in hypotheses]
                for name, hypotheses in zip(request.targets, request.outputs, strict=True)
            ]
            cut_off = any(hypotheses[0].cut_off for hypotheses in request.outputs)
            results.append(Generation(tuple(d[0][0] for d in decoded), tuple(decoded[-1]), cut_off))
        return results

    def _decode_config(self, task: Task, requests: list[Request], options: dict) -> DecodeConfig:
        decode = self._config.decode
        if not options or not requests:
            return decode
        modality = self._decoder.tokenizer(requests[0].targets[-1]).space.modality
        stored = to_plain(decode.search(task.name, modality, is_last=True))
        if options.get("temperature") == 0 or options.get("beam_size", 1) > 1:
            stored |= {"temperature": 0, "top_k": None, "top_p": 1}
        searches = {task.name: from_plain(SearchConfig, stored | options)}
        # Through the whole config, which checks that the model supports them.
        return replace(self._config, decode=replace(decode, tasks=searches)).decode

    def _decode(self, name: str, tokens: np.ndarray) -> str | Speech:
        tokenizer = self._decoder.tokenizer(name)
        value = tokenizer.decode(tokens)
        return (
            Speech(value, tokenizer.sample_rate) if isinstance(tokenizer, AudioTokenizer) else value
        )


def _from_array(samples: np.ndarray, rate: int, *, wanted_rate: int) -> np.ndarray:
    if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
        samples = samples.T
    if samples.size == 0 or samples.ndim > 2 or not np.isfinite(samples).all():
        raise UserError("audio must be finite (samples,) or (samples, channels), and not empty.")
    return to_mono_at(samples, rate, wanted_rate)
