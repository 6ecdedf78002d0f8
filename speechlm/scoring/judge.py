"""A recogniser that says what it hears in generated speech: a Whisper, or the model itself."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from speechlm.errors import UserError
from speechlm.formats.audio import to_mono_at
from speechlm.generate.request import Request
from speechlm.models.opening import open_model
from speechlm.normalizers import load_normalizer
from speechlm.sequence.builder import Segment
from speechlm.sequence.task import resolve_task

SAMPLE_RATE = 16_000
_CLIPS_AT_ONCE = 48
_SAMPLES_TO_IDENTIFY = 30 * SAMPLE_RATE


@cache
def _spellings(phrase: str, language: str | None) -> list[str]:
    """The ways in which Whisper writes a phrase: " seven", " Seven.", " 7!" and so on."""
    forms = {phrase, phrase.lower(), phrase.capitalize()}
    if language == "en":
        # The normaliser writes every number in figures except a lone "one".
        figures = load_normalizer("whisper_english")(phrase).strip()
        forms.add("1" if figures == "one" else figures or phrase)
    return sorted({f" {form}{end}" for form in forms for end in ("", ".", "!")})


class Judge:
    """Any model that has `asr` can transcribe. Languages and choices need a Whisper."""

    def __init__(self, model: str) -> None:
        self._decoder: Any = open_model(model, precision="fp32")  # On any hardware.
        if "asr" not in (config := self._decoder.folder.config).tasks:
            raise UserError("it does not transcribe.")
        self._task, self.languages = resolve_task("asr", config), set(self._decoder.languages)
        # Tasks of one experiment share their real and resynthesised clips.
        self._heard: dict[tuple[bytes, str | None, tuple[str, ...]], str] = {}

    def hear(
        self, clips: Iterable[np.ndarray], language: str | None, choices: tuple[str, ...] = ()
    ) -> list[str]:
        """What each mono 16 kHz clip says, or its likeliest choice. Zeros alone say nothing."""
        heard, rest = [], iter(clips)
        while batch := list(islice(rest, _CLIPS_AT_ONCE)):
            keys = [(hashlib.sha256(clip.tobytes()).digest(), language, choices) for clip in batch]
            pairs = zip(keys, batch, strict=True)
            new = {key: clip for key, clip in pairs if clip.any() and key not in self._heard}
            if choices:
                scores = (self._log_likelihoods(clip, language, choices) for clip in new.values())
                texts = [choices[one.argmax()] for one in scores]
            else:
                texts = self._transcribe(list(new.values()), language)
            self._heard.update(zip(new, texts, strict=True))
            heard += [self._heard.get(key, "") for key in keys]
        return heard

    def identify(self, clips: Iterable[np.ndarray]) -> str:
        """The language of as many of the clips as fill one window."""
        samples = np.zeros(1, np.float32)
        for clip in clips:
            samples = np.concatenate([samples, clip])
            if len(samples) >= _SAMPLES_TO_IDENTIFY:
                break
        return self._decoder.identify(self._encode(samples).tokens)

    def _encode(self, samples: np.ndarray) -> Segment:
        part = self._task.conditions[0]
        tokenizer = self._decoder.tokenizer(part.tokenizer)
        tokens = tokenizer.encode(to_mono_at(samples, SAMPLE_RATE, tokenizer.sample_rate))
        return Segment(part.tokenizer, part.role, tokens)

    def _log_likelihoods(
        self, samples: np.ndarray, language: str | None, choices: Sequence[str]
    ) -> np.ndarray:
        """Of each choice, summed over its spellings."""
        by_choice = [_spellings(phrase, language) for phrase in choices]
        texts = [spelling for spellings in by_choice for spelling in spellings]
        by_text = self._decoder.log_likelihoods(self._encode(samples).tokens, language, texts)
        starts = np.cumsum([0, *map(len, by_choice[:-1])])
        return np.logaddexp.reduceat(by_text, starts)

    def _transcribe(self, clips: Sequence[np.ndarray], language: str | None) -> list[str]:
        """A clip that the model cannot take says nothing."""
        settings = self._decoder.folder.config.decode
        targets = [part.tokenizer for part in self._task.targets]
        requests = [
            Request([self._encode(clip)], targets, [settings.seed], language=language)
            for clip in clips
        ]
        self._decoder.generate(self._task, requests, settings)
        text = self._decoder.tokenizer(targets[-1])
        return ["" if one.problem else text.decode(one.outputs[-1][0].tokens) for one in requests]
