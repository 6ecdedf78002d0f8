"""The language of each training example, which Whisper's prompt must name."""

from functools import partial
from typing import Any

import numpy as np

from speechlm.data.examples import ExampleSet
from speechlm.languages import whisper_code
from speechlm.models.family import OptionalTables
from speechlm.models.whisper.layout import WhisperLayout
from speechlm.models.whisper.predictor import identify_languages
from speechlm.sequence.builder import Segment
from speechlm.sequence.task import ASSISTANT, LANGUAGE_TABLE


def with_languages(
    examples: ExampleSet, layout: WhisperLayout, tables: OptionalTables
) -> ExampleSet:
    """From utt2lang, else `model.whisper.language`, else as the starting model identifies it."""
    if not layout.languages or any(part.modality == "label" for part in examples.task.parts):
        return examples
    if layout.fixed_language is None:
        names = tables.predict(LANGUAGE_TABLE, partial(_identify, layout), layout.window)
    else:
        names = tables.read(LANGUAGE_TABLE) or {}
    if not names:
        return examples
    known = layout.languages
    tokens = {name: known.get(whisper_code(name, known) or "") for name in set(names.values())}
    ids = map(examples.id, range(len(examples)))
    own = [tokens.get(names.get(key, "")) or layout.fixed_language for key in ids]
    return _InLanguages(examples, np.array(own, np.int32))


class _InLanguages(ExampleSet):
    def __init__(self, examples: ExampleSet, tokens: np.ndarray) -> None:
        vars(self).update(vars(examples))
        self._tokens = tokens

    def segments(self, example: int) -> list[Segment]:
        audio, text = super().segments(example)
        return [audio, Segment("label", ASSISTANT, np.array([[self._tokens[example]]])), text]


def _identify(layout: WhisperLayout, model: Any, batch: list[list[Segment]]) -> list[str]:
    return identify_languages(layout, model, [audio.tokens for audio, _ in batch])
