"""Whisper's language tokens: `fr`, `fr-CA` and `French` all give the one for French."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from speechlm.config.tokenizers import TokenizerConfig
from speechlm.languages import whisper_code
from speechlm.registry import register
from speechlm.storage import read_json, write_json
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.base import Texts, Tokenizer, TokenSpace
from speechlm.tokenizers.common.texts import one_stream

FACTS = "facts.json"


@dataclass(frozen=True, kw_only=True)
class WhisperLanguageConfig(TokenizerConfig):
    """Whisper's token for a language's code or English name. That family's `label` tokenizer."""

    MODALITY = "label"
    NEEDS_TRAINING_SET = False
    model: str
    """A hub name or a folder."""


@register("whisper_language")
class WhisperLanguageTokenizer(Tokenizer):
    Config = WhisperLanguageConfig
    ADJUSTABLE = ("model",)

    def __init__(self, config: WhisperLanguageConfig, directory: Path) -> None:
        self._ids: dict[str, int] = read_json(directory / FACTS)
        self._codes = {token: code for code, token in self._ids.items()}
        self.space = TokenSpace(modality="label", streams=1, codebook_size=max(self._codes) + 1)

    @classmethod
    def train(cls, config: WhisperLanguageConfig, data: Texts, directory: Path) -> None:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        with pretrained.loading_source(config.model):
            ids = pretrained.source_tokenizer(config.model).get_vocab()
        known = {code: ids[f"<|{code}|>"] for code in LANGUAGES if f"<|{code}|>" in ids}
        pretrained.check_kind(config.model, "whisper" if known else "text model", ["whisper"])
        write_json(directory / FACTS, known)

    def encode(self, value: str) -> np.ndarray:
        """No token for a language that Whisper lacks, so that the utterance is listed."""
        token = self._ids.get(whisper_code(value) or "")
        return one_stream([] if token is None else [token])

    def decode(self, tokens: np.ndarray) -> str:
        return " ".join(self._codes[token] for token in tokens[:, 0].tolist())
