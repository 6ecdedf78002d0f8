"""Labels, such as speakers and classes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from speechlm.config.tokenizers import TokenizerConfig
from speechlm.formats.datadir import UNKNOWN_SPEAKER
from speechlm.registry import register
from speechlm.storage import read_json, write_json
from speechlm.tokenizers.base import Texts, Tokenizer, TokenSpace
from speechlm.tokenizers.common.texts import one_stream

UNKNOWN = 0
LABELS = "labels.json"


@dataclass(frozen=True, kw_only=True)
class LabelConfig(TokenizerConfig):
    """One token for each distinct value, such as a speaker's name."""

    MODALITY = "label"


@register("label")
class LabelTokenizer(Tokenizer):
    Config = LabelConfig

    def __init__(self, config: LabelConfig, directory: Path) -> None:
        self.labels: list[str] = read_json(directory / LABELS)
        self._ids = {label: number for number, label in enumerate(self.labels, UNKNOWN + 1)}
        self._other = self._ids.get(UNKNOWN_SPEAKER, UNKNOWN)
        self.space = TokenSpace(
            modality="label", streams=1, codebook_size=len(self.labels) + 1, unknown=UNKNOWN
        )

    @classmethod
    def train(cls, config: LabelConfig, data: Texts, directory: Path) -> None:
        write_json(directory / LABELS, sorted(set(data)))

    @classmethod
    def extend(cls, config: LabelConfig, data: Texts, source: Path, directory: Path) -> None:
        labels = read_json(source / LABELS)
        write_json(directory / LABELS, labels + sorted(set(data).difference(labels)))

    def encode(self, value: str) -> np.ndarray:
        return one_stream([self._ids.get(value, self._other)])

    def decode(self, tokens: np.ndarray) -> str:
        return " ".join(self.labels[token - 1] for token in tokens[:, 0] if token != UNKNOWN)
