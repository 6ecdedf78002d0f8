"""An example as Whisper reads it."""

from collections.abc import Sequence

import numpy as np

from speechlm.languages import known_code
from speechlm.models.whisper.config import WhisperModelConfig
from speechlm.sequence.builder import Features, Segment, Target, TokenSequence
from speechlm.sequence.layouts import Layout
from speechlm.sequence.task import ASSISTANT, USER
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.tokenizers.common.whisper_marks import marked_languages


class WhisperLayout(Layout):
    """The rows are the decoder's, in Whisper's own ids; the audio goes to the encoder."""

    def __init__(self, vocabulary: Vocabulary, config: WhisperModelConfig) -> None:
        super().__init__(vocabulary, config)
        self._marks = vocabulary.spaces["text"].specials
        self.languages = marked_languages(self._marks)
        """Each code's token. Empty in a model for English alone."""
        # Their names differ between Whispers, but not their places.
        self.previous_mark, self.no_speech_mark = (self._marks["notimestamps"] - n for n in (2, 1))
        self.window = vocabulary.spaces["audio"].max_frames or 0
        self.least_cost = 0 if config.whisper.trim else self.window
        self.fixed_language: int | None = None
        if (name := config.whisper.language) is not None:
            self.fixed_language = self.languages.get(known_code(name, self.languages or ["en"]))

    def example(self, task: str, segments: Sequence[Segment], seed: Sequence[int]) -> TokenSequence:
        by_tokenizer = {segment.tokenizer: segment.tokens for segment in segments}
        language = by_tokenizer["label"][0, 0] if "label" in by_tokenizer else self.fixed_language
        prompt, text = self.prompt(task, language), by_tokenizer["text"]
        if len(text) and text[0, 0] > self._marks["notimestamps"]:  # It has timestamps.
            prompt = prompt[:-1]
        targets = [Target("text", len(prompt) - 1, np.vstack([text, [self._marks["end"]]]))]
        if self.languages:
            targets.append(Target("text", 0, prompt[1:2], self._config.whisper.language_weight))
        features = Features("audio", None, by_tokenizer["audio"])
        return TokenSequence([prompt, text], targets, features=(features,))

    def prompt(self, task: str, language: int | None) -> np.ndarray:
        """(rows, 1): the tokens before the text."""
        marks = self._marks
        action = "translate" if task in self._config.whisper.translate_tasks else "transcribe"
        middle = [language, marks[action]] if self.languages else []
        return np.array([marks["start"], *middle, marks["notimestamps"]])[:, None]

    def dummy(self) -> TokenSequence:
        language = Segment("label", USER, np.zeros((1, 1), np.int64))
        segments = [self._blank("audio", USER), language, self._blank("text", ASSISTANT)]
        return self.example("", segments, [0])
