"""Whisper's language tokens: `fr`, `fr-CA` and `French` all give the one for French."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from speechlm.config.tokenizers import TokenizerConfig
from speechlm.languages import whisper_code
from speechlm.registry import register
from speechlm.storage import read_json, write_json
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.base import HEADER, Texts, Tokenizer, TokenSpace
from speechlm.tokenizers.common.texts import one_stream
from speechlm.tokenizers.common.whisper_marks import added_ids, language_ids

FACTS = "facts.json"


@dataclass(frozen=True, kw_only=True)
class WhisperLanguageConfig(TokenizerConfig):
    """Whisper's token for a language's code or English name. That family's `label` tokenizer."""

    MODALITY = "label"
    NEEDS_TRAINING_SET = False
    model: str
    """A hub name or a folder."""
    new_languages: dict[str, str] = field(default_factory=dict, metadata={"sparse": True})
    """Filled in for you, from `model.whisper.new_languages`."""


@register("whisper_language")
class WhisperLanguageTokenizer(Tokenizer):
    Config = WhisperLanguageConfig
    ADJUSTABLE = "model", "new_languages"

    def __init__(self, config: WhisperLanguageConfig, directory: Path) -> None:
        self._ids: dict[str, int] = read_json(directory / FACTS)
        self._codes = {token: code for code, token in self._ids.items()}
        self.space = TokenSpace(modality="label", streams=1, codebook_size=max(self._codes) + 1)

    @classmethod
    def train(cls, config: WhisperLanguageConfig, data: Texts, directory: Path) -> None:
        with pretrained.loading_source(config.model):
            known = language_ids(pretrained.source_tokenizer(config.model))
        pretrained.check_kind(config.model, "whisper" if known else "text model", ["whisper"])
        write_json(directory / FACTS, known | added_ids(known, config.new_languages))

    @classmethod
    def extend(
        cls, config: WhisperLanguageConfig, data: Texts, source: Path, directory: Path
    ) -> None:
        if config.new_languages == read_json(source / HEADER)["config"].get("new_languages", {}):
            super().extend(config, data, source, directory)
        else:
            cls.train(config, data, directory)

    def encode(self, value: str) -> np.ndarray:
        """No token for a language that Whisper lacks, so that the utterance is listed."""
        token = self._ids.get(whisper_code(value, self._ids) or "")
        return one_stream([] if token is None else [token])

    def decode(self, tokens: np.ndarray) -> str:
        return " ".join(self._codes[token] for token in tokens[:, 0].tolist())
