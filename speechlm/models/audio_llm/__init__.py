"""transformers' own audio LLMs, through their own processors. No code here knows one by name."""

import shutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from speechlm import config as settings
from speechlm.config.schema import BadSetting
from speechlm.errors import UserError
from speechlm.models.audio_llm.config import AudioLLMConfig
from speechlm.models.audio_llm.layout import AudioLLMLayout
from speechlm.models.family import PretrainedFamily
from speechlm.registry import register
from speechlm.sequence.task import ASSISTANT, TURN_TABLES, Part, Task
from speechlm.storage import write_json
from speechlm.tokenizers.common.processor_template import TRANSCRIBE
from speechlm.tokenizers.types.processor_audio import PROCESSOR

if TYPE_CHECKING:
    from speechlm.models.decoder import Decoder
    from speechlm.models.folder import ModelFolder
    from speechlm.nn.network import Network


@register("audio_llm")
class AudioLLM(PretrainedFamily):
    Config = AudioLLMConfig
    layout_class = AudioLLMLayout
    auto_class = "AutoModelForSeq2SeqLM"
    measures = ("likelihood",)
    published_tasks = ("asr", "dialogue")
    default_tasks = {"asr": {"instruction": [TRANSCRIBE]}}  # noqa: RUF012

    def network_class(self) -> "type[Network]":
        from speechlm.models.audio_llm.network import AudioLLMNetwork

        return AudioLLMNetwork

    def decoder_class(self) -> "type[Decoder]":
        from speechlm.models.causal_lm.decoder import CausalDecoder

        return CausalDecoder

    @classmethod
    def is_default_for(cls, hf_config: dict[str, Any]) -> bool:
        hears = bool(hf_config.keys() & {"audio_token_id", "audio_token_index"})
        return hears and "text_config" in hf_config and "vision_config" not in hf_config

    @classmethod
    def can_load(cls, hf_config: Any) -> bool:
        return super().can_load(hf_config) and cls.is_default_for(hf_config.to_dict())

    @classmethod
    def default_tokenizers(cls, pretrained: str) -> dict[str, Any]:
        as_recorded = {"trim_silence": False, "normalize_loudness": False}
        return {
            "text": {"type": "processor_text", "model": pretrained},
            "audio": {"type": "processor_audio", "model": pretrained, **as_recorded},
        }

    def check_config(self, config: settings.Config) -> None:
        super().check_config(config)
        for name, own in self.default_tokenizers(self.config.pretrained).items():
            if any(
                getattr(config.tokenizers.get(name), k, None) != own[k] for k in ("type", "model")
            ):
                raise BadSetting(("tokenizers", name), "is fixed for an audio LLM; remove it.")
        for key, value in vars(config.augment).items():
            if key != "speeds" and value != getattr(settings.AugmentConfig, key):
                raise BadSetting(
                    ("augment", key),
                    "is not for an audio LLM, which makes its own features. Only `speeds` is.",
                )

    def task_parts(self, parts: tuple[Part, ...], metrics: Sequence[str]) -> tuple[Part, ...]:
        if parts[-1].table in TURN_TABLES.values():
            return parts
        targets = [part.tokenizer for part in parts if part.role == ASSISTANT]
        given = {part.tokenizer for part in parts if part.role != ASSISTANT}
        if targets != ["text"] or not given or not given <= {"audio", "text"}:
            raise UserError(
                "an audio LLM reads audio or text, and writes one text. For a table of labels, "
                "name a copy of it `text.NAME`."
            )
        return parts

    def unused_search_settings(
        self, config: settings.Config, task: Task, modality: str
    ) -> dict[str, str]:
        return {
            "guidance": "an audio LLM has no guidance",
            "ctc_weight": "an audio LLM has no CTC",
            "tries": "an audio LLM does not speak",
        }

    def finish_export(self, folder: "ModelFolder") -> None:
        from speechlm.models.folder import HEADER, without_places

        own, processor = folder.architectures, folder.tokenizer_dir("text") / PROCESSOR
        others = shutil.ignore_patterns(HEADER)
        shutil.copytree(processor, folder.directory, ignore=others, dirs_exist_ok=True)
        folder.add_transformers_config()
        write_json(folder.directory / "generation_config.json", without_places(own["generation"]))
