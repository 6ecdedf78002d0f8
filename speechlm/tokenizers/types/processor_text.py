"""An audio LLM's own text tokenizer, with its processor's way of writing a conversation."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from speechlm.config.schema import BadSetting
from speechlm.errors import UserError
from speechlm.registry import register
from speechlm.storage import read_json, write_json
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.base import TURN_END, Texts
from speechlm.tokenizers.common.chat_template import ChatTemplate
from speechlm.tokenizers.common.processor_template import ProcessorTemplate
from speechlm.tokenizers.types.pretrained import (
    FACTS,
    PretrainedTextConfig,
    PretrainedTextTokenizer,
)
from speechlm.tokenizers.types.processor_audio import PROCESSOR, source_processor


@dataclass(frozen=True, kw_only=True)
class ProcessorTextConfig(PretrainedTextConfig):
    """Text, by an audio LLM's own processor. The default in the family `audio_llm`."""

    chat_template: str = "auto"
    """Only the model's own."""
    language: str | None = None
    """Named when a transcript is asked for, if the processor takes one. Unset: not named."""

    def __post_init__(self) -> None:
        if self.chat_template != "auto":
            raise BadSetting(("chat_template",), "is fixed for an audio LLM; remove it.")


@register("processor_text")
class ProcessorTextTokenizer(PretrainedTextTokenizer):
    Config = ProcessorTextConfig
    ADJUSTABLE = (*PretrainedTextTokenizer.ADJUSTABLE, "language")  # type: ignore[assignment]

    def __init__(self, config: ProcessorTextConfig, directory: Path) -> None:
        from speechlm.tokenizers.common.audio_processor import AudioProcessor

        self.processor, self._language = AudioProcessor(directory / PROCESSOR), config.language
        super().__init__(config, directory)

    def _template(self) -> ChatTemplate:
        return ChatTemplate(
            self.inner, ProcessorTemplate(self.processor, self.inner, self._language)
        )

    @classmethod
    def train(cls, config: Any, data: Texts, directory: Path) -> None:
        processor = source_processor(config.model)
        processor.save(directory / PROCESSOR)
        with tempfile.TemporaryDirectory() as plain, pretrained.loading_source(config.model):
            # mistral-common's tokenizer reads no special token in a text, so it is converted.
            converts = {} if processor.takes_text else {"save_format": "hf"}
            processor.inner.tokenizer.save_pretrained(plain, **converts)
            shutil.copy(directory / PROCESSOR / "config.json", plain)
            cased = {"lowercase": config.lowercase, "lower_capitals": config.lower_capitals}
            super().train(
                PretrainedTextConfig(type="pretrained", model=plain, **cased), data, directory
            )
        try:
            turn_end = cls(config, directory)._template().turn_end
        except UserError as error:
            key = "language" if config.language else "model"
            raise BadSetting((key,), f"cannot be used: {error}. Change or remove it.") from None
        facts = read_json(directory / FACTS)
        write_json(
            directory / FACTS, facts | {"specials": facts["specials"] | {TURN_END: turn_end}}
        )

    def decode(self, tokens: np.ndarray) -> str:
        """Without the language, which some models name before the transcript."""
        extract = getattr(self.processor.inner, "extract_transcription", str)
        return extract(super().decode(tokens))
