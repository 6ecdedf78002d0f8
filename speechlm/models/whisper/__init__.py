"""Whisper."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from speechlm import config as settings
from speechlm.config.schema import BadSetting
from speechlm.errors import UserError
from speechlm.formats.datadir.sorted_table import SortedTable
from speechlm.languages import whisper_code
from speechlm.models.family import OptionalTables, PretrainedFamily
from speechlm.models.whisper.config import WhisperModelConfig
from speechlm.models.whisper.layout import WhisperLayout
from speechlm.registry import register
from speechlm.sequence.task import ASSISTANT, LANGUAGE_TABLE, Part, Task
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.tokenizers.base import TokenSpace

if TYPE_CHECKING:
    from speechlm.data.examples import ExampleSet
    from speechlm.models.decoder import Decoder
    from speechlm.models.folder import ModelFolder
    from speechlm.nn.network import Network

TRIMMED_LR = 1e-4  # The encoder has to learn to do without the padding.


@register("whisper")
class Whisper(PretrainedFamily):
    Config = WhisperModelConfig
    layout_class = WhisperLayout
    auto_class = "AutoModelForSpeechSeq2Seq"
    published_tasks = ("asr", "st")
    optional_tables = (LANGUAGE_TABLE,)

    def network_class(self) -> "type[Network]":
        from speechlm.models.whisper.network import WhisperNetwork

        return WhisperNetwork

    def decoder_class(self) -> "type[Decoder]":
        from speechlm.models.whisper.decoder import WhisperDecoder

        return WhisperDecoder

    @classmethod
    def is_default_for(cls, hf_config: dict[str, Any]) -> bool:
        return hf_config.get("model_type") == "whisper"

    @classmethod
    def can_load(cls, hf_config: Any) -> bool:
        return hf_config.model_type == "whisper"

    @classmethod
    def default_tokenizers(cls, pretrained: str) -> dict[str, Any]:
        # It has heard all kinds of pauses and levels.
        as_recorded = {"trim_silence": False, "normalize_loudness": False}
        return {
            # It has hardly seen text in capitals, and spells such text letter by letter.
            "text": {"type": "pretrained", "model": pretrained, "lower_capitals": True},
            "audio": {"type": "encoder", "model": pretrained, "trainable": True, **as_recorded},
            "label": {"type": "whisper_language", "model": pretrained},
        }

    @classmethod
    def default_training(cls, model: dict[str, Any], train: dict[str, Any]) -> dict[str, Any]:
        defaults, own = super().default_training(model, train), model.get("whisper")
        if isinstance(own, dict) and own.get("trim") and model.get("lora") is None:
            defaults["lr"] = TRIMMED_LR
        return defaults

    def tokenizer_settings(self) -> dict[str, Any]:
        return {"new_languages": self.config.whisper.new_languages}

    def check_config(self, config: settings.Config) -> None:
        super().check_config(config)
        audio = config.tokenizers.get("audio")
        if audio is None or not audio.trains_encoder or getattr(audio, "stack", 1) != 1:
            raise BadSetting(("tokenizers", "audio"), "is fixed for Whisper; remove it.")

    def task_parts(self, parts: tuple[Part, ...], metrics: Sequence[str]) -> tuple[Part, ...]:
        """With the language, unless the task or the config names it."""
        shape = [part.tokenizer for part in parts]
        if shape not in (["audio", "text"], ["audio", "label", "text"]):
            raise UserError("Whisper takes audio, then a language if you like, and writes text.")
        if "label" in shape or self.config.whisper.language is not None:
            return parts
        audio, text = parts
        return audio, Part(LANGUAGE_TABLE, "label", "label", ASSISTANT), text

    def can_omit(self, part: Part) -> bool:
        return part.tokenizer == "label" and part.role == ASSISTANT

    def check_table(self, part: Part, table: Path, source: Path) -> None:
        if part.tokenizer != "label":
            return
        examples = {language: key for key, language in SortedTable(table).rows()}
        for language, key in examples.items():
            if language and whisper_code(language, self.config.whisper.new_languages) is None:
                raise UserError(
                    f"{source} gives {key} the language {language!r}, which Whisper does not "
                    "know. Correct it; or give it a token that starts from a language which "
                    "Whisper knows: --set model.whisper.new_languages.CODE=NEIGHBOUR; or train "
                    "under that one's token: --set model.whisper.language=CODE"
                )

    def context_length(self, native: TokenSpace | None) -> int:
        """Its tokenizer's limit is for the text alone."""
        return self.config.max_length

    def completed(
        self, examples: "ExampleSet", vocabulary: Vocabulary, tables: OptionalTables
    ) -> "ExampleSet":
        from speechlm.models.whisper.languages import with_languages

        layout, new = WhisperLayout(vocabulary, self.config), self.config.whisper.new_languages
        is_told = any(part.modality == "label" for part in examples.task.parts)
        if new and not is_told and layout.fixed_language is None:
            raise UserError(
                f"a set of the task {examples.task.name} has no {LANGUAGE_TABLE}, and Whisper "
                f"cannot identify the new language {min(new)} yet. Add that table, or give its "
                "corpus a `language`, or set model.whisper.language."
            )
        return with_languages(examples, layout, tables)

    def for_training(self, examples: "ExampleSet", vocabulary: Vocabulary) -> "ExampleSet":
        from speechlm.models.whisper.timestamps import with_timestamps

        return with_timestamps(examples, vocabulary, self.config.whisper.timestamps)

    def auxiliary_metrics(self, main_loss: float, loss: float, accuracy: float) -> dict[str, float]:
        return {"language_loss": loss, "recognition_loss": main_loss, "language_accuracy": accuracy}

    def finish_export(self, folder: "ModelFolder") -> None:
        from speechlm.models.whisper.export import add_transformers_files

        add_transformers_files(folder, self.config.whisper)

    def convert(self, folder: "ModelFolder", runtime: str, directory: Path) -> None:
        from speechlm.models.whisper.export import write_ctranslate2

        write_ctranslate2(folder, self.config, directory)

    def unused_search_settings(
        self, config: settings.Config, task: Task, modality: str
    ) -> dict[str, str]:
        return {
            "guidance": "Whisper has no guidance",
            "ctc_weight": "Whisper has no CTC",
            "tries": "Whisper does not speak",
        }
