"""How each family of models lays an example out for training."""

from collections.abc import Sequence

import numpy as np

from speechlm.config import ModelConfig
from speechlm.languages import known_code
from speechlm.sequence.builder import (
    Features,
    Segment,
    Target,
    TokenSequence,
    Transcript,
    build_example,
)
from speechlm.sequence.delay import EMPTY
from speechlm.sequence.task import ASSISTANT, USER
from speechlm.sequence.vocabulary import Vocabulary


class CausalLayout:
    least_cost = 0
    """The positions that even the shortest example takes in a micro-batch."""

    def __init__(self, vocabulary: Vocabulary, config: ModelConfig) -> None:
        self.vocabulary, self._config = vocabulary, config

    def example(self, task: str, segments: Sequence[Segment], seed: Sequence[int]) -> TokenSequence:
        sequence = build_example(self.vocabulary, task, segments)
        if self._config.ctc_weight and sequence.heard:
            first = next(segment for segment in segments if segment.role == ASSISTANT)
            if first.tokenizer == "text":
                classes = self.vocabulary.ctc_classes[first.tokens[:, 0]]
                return sequence._replace(transcript=Transcript(classes, self._config.ctc_weight))
        return sequence

    def dummy(self) -> TokenSequence:
        """The least work that uses the whole model."""
        segments = [self._blank(self.vocabulary.predicted[0], ASSISTANT)]
        return self.example(self.vocabulary.tasks[0], segments, [0])

    def _blank(self, tokenizer: str, role: str) -> Segment:
        space = self.vocabulary.spaces[tokenizer]
        kind = np.float32 if space.continuous else np.int64
        return Segment(tokenizer, role, np.zeros((1, space.streams), kind))


class MaskedLayout(CausalLayout):
    """`[CLS] source [SEP] target [SEP]`, with a seeded share of the target masked."""

    def example(self, task: str, segments: Sequence[Segment], seed: Sequence[int]) -> TokenSequence:
        *conditions, target = segments
        masked = self.mask(target.tokens, seed)
        sequence = self.prompt(task, conditions, masked)
        labels = np.where(masked != target.tokens, target.tokens, EMPTY)
        return sequence._replace(targets=[sequence.targets[0]._replace(cells=labels)])

    def mask(self, tokens: np.ndarray, seed: Sequence[int]) -> np.ndarray:
        count = min(len(tokens), max(1, round(self._config.mask_share * len(tokens))))
        masked = tokens.copy()
        chosen = np.random.default_rng([*seed, 3]).choice(len(tokens), count, replace=False)
        masked[chosen] = self.vocabulary.spaces["text"].specials["mask"]
        return masked

    def prompt(self, task: str, conditions: Sequence[Segment], masked: np.ndarray) -> TokenSequence:
        """Its one target covers all of `masked`."""
        vocabulary = self.vocabulary
        separator = vocabulary.marker_row(ASSISTANT, "text")
        blocks = [vocabulary.task_row(task)]
        for segment in conditions:
            blocks += [vocabulary.rows(segment.tokenizer, segment.tokens), separator]
        first_row = sum(map(len, blocks))
        blocks += [vocabulary.rows("text", masked), separator]
        # BERT gives the second text of a pair another type, and a lone text the first's.
        prefix = first_row if conditions else sum(map(len, blocks))
        return TokenSequence(blocks, [Target("text", first_row, masked)], prefix=prefix)


class WhisperLayout(CausalLayout):
    """The rows are the decoder's, in Whisper's own ids; the audio goes to the encoder."""

    def __init__(self, vocabulary: Vocabulary, config: ModelConfig) -> None:
        super().__init__(vocabulary, config)
        self._marks = vocabulary.spaces["text"].specials
        self.languages = {k.removeprefix("@"): v for k, v in self._marks.items() if k[0] == "@"}
        """Each code's token. None in a model for English alone."""
        self.window = vocabulary.spaces["audio"].max_frames or 0
        self.least_cost = 0 if config.whisper.trim else self.window
        self.fixed_language = self.language_token(config.whisper.language)

    def language_token(self, code: str | None) -> int | None:
        if code is None:
            return None
        return self.languages.get(known_code(code, self.languages or ["en"]))

    def example(self, task: str, segments: Sequence[Segment], seed: Sequence[int]) -> TokenSequence:
        by_tokenizer = {segment.tokenizer: segment.tokens for segment in segments}
        language = by_tokenizer["label"][0, 0] if "label" in by_tokenizer else self.fixed_language
        prompt, text = self.prompt(task, language), by_tokenizer["text"]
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


def layout_for(vocabulary: Vocabulary, config: ModelConfig) -> CausalLayout:
    kinds = {"causal_lm": CausalLayout, "masked_lm": MaskedLayout, "whisper": WhisperLayout}
    return kinds[config.family](vocabulary, config)
