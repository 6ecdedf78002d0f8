"""The language of each training example, which Whisper's prompt must name."""

from functools import partial

import numpy as np
import torch

from speechlm.data.examples import ExampleSet
from speechlm.data.packing import pack
from speechlm.languages import whisper_code
from speechlm.models.optional_tables import OptionalTables
from speechlm.models.whisper.layout import WhisperLayout
from speechlm.nn.network import Network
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
    tokens = {name: layout.languages.get(whisper_code(name) or "") for name in set(names.values())}
    ids = map(examples.id, range(len(examples)))
    own = [tokens.get(names.get(key, "")) or layout.fixed_language for key in ids]
    return _InLanguages(examples, np.array(own, np.int32))


class _InLanguages(ExampleSet):
    def __init__(self, examples: ExampleSet, tokens: np.ndarray) -> None:
        vars(self).update(vars(examples))
        self._tokens = tokens

    def segments(self, example: int) -> list[Segment]:
        audio, text = super().segments(example)
        return [audio, _language_segment(self._tokens[example]), text]


def _language_segment(token: int) -> Segment:
    return Segment("label", ASSISTANT, np.array([[token]]))


@torch.no_grad()
def _identify(layout: WhisperLayout, model: Network, batch: list[list[Segment]]) -> list[str]:
    codes, tokens = list(layout.languages), list(layout.languages.values())
    # The language is predicted before it is read, so any will do here; and no text is needed.
    language = _language_segment(tokens[0])
    sequences = [
        layout.example("", [audio, language, text._replace(tokens=text.tokens[:0])], [0])
        for audio, text in batch
    ]
    packed = pack(sequences, layout.vocabulary)
    logits = model(packed)["text"][:, 0, tokens].cpu()[packed.labels["text"].auxiliary]
    return [codes[best] for best in logits.argmax(dim=1).tolist()]
