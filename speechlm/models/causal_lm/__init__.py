"""Decoder-only language models over any number of streams."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from speechlm import config as settings
from speechlm.config.schema import BadSetting
from speechlm.models.causal_lm.config import CausalConfig
from speechlm.models.causal_lm.layout import CausalLayout
from speechlm.models.causal_lm.streaming.checks import SEARCH_KEYS, check_streaming
from speechlm.models.causal_lm.streaming.layout import StreamingLayout
from speechlm.models.family import Family
from speechlm.registry import register
from speechlm.sequence.layouts import Layout
from speechlm.sequence.task import TIMES_TABLE, Task, resolve_task
from speechlm.sequence.vocabulary import Vocabulary

if TYPE_CHECKING:
    from speechlm.models.decoder import Decoder
    from speechlm.models.folder import ModelFolder
    from speechlm.nn.network import Network


@register("causal_lm")
class CausalLM(Family):
    Config = CausalConfig
    layout_class = CausalLayout
    measures = ("likelihood",)

    def __init__(self, config: CausalConfig) -> None:
        super().__init__(config)
        self.optional_tables = (TIMES_TABLE,) if config.attention_window else ()

    def layout(self, vocabulary: Vocabulary) -> Layout:
        if self.config.attention_window:
            return StreamingLayout(vocabulary, self.config)
        return super().layout(vocabulary)

    @classmethod
    def default_tokenizers(cls, pretrained: str) -> dict[str, Any]:
        return {"text": {"type": "pretrained", "model": pretrained, "chat_template": "auto"}}

    def network_class(self) -> "type[Network]":
        from speechlm.models.causal_lm.network import MultiStreamLM
        from speechlm.models.causal_lm.pretrained import PretrainedLM
        from speechlm.models.causal_lm.streaming.network import StreamingLM

        if self.config.attention_window:
            return StreamingLM
        return MultiStreamLM if self.config.pretrained is None else PretrainedLM

    def decoder_class(self) -> "type[Decoder]":
        from speechlm.models.causal_lm.decoder import CausalDecoder
        from speechlm.models.causal_lm.streaming.decoder import StreamingDecoder

        return StreamingDecoder if self.config.attention_window else CausalDecoder

    def check_config(self, config: settings.Config) -> None:
        check_streaming(config, self.config)
        for path, search in config.decode.searches().items():
            if search.ctc_weight and not self.config.ctc_weight:
                raise BadSetting(
                    ("decode", *path, "ctc_weight"),
                    "needs a model trained with model.ctc_weight above 0, such as 0.3.",
                )

    def auxiliary_metrics(self, main_loss: float, loss: float, accuracy: float) -> dict[str, float]:
        if self.config.attention_window:
            return {"mark_loss": loss, "mark_accuracy": accuracy, "token_loss": main_loss}
        return {"ctc_loss": loss, "attention_loss": main_loss}

    def convert(self, folder: "ModelFolder", runtime: str, directory: Path) -> None:
        if runtime != "transformers":
            return super().convert(folder, runtime, directory)
        from speechlm.models.causal_lm.voxtral import write_voxtral

        write_voxtral(folder, directory)

    def unused_search_settings(
        self, config: settings.Config, task: Task, modality: str
    ) -> dict[str, str]:
        if self.config.attention_window:
            return dict.fromkeys(SEARCH_KEYS, "a streaming model writes its likeliest word at once")
        reasons = {}
        if modality != "text" or not any(part.modality == "audio" for part in task.conditions):
            reasons["ctc_weight"] = "CTC scores only the text of audio"
        if modality != "audio" or not _can_transcribe_itself(config, task):
            reasons["tries"] = "only speech of a text is tried again, by a model that also has asr"
        return reasons


def _can_transcribe_itself(config: settings.Config, task: Task) -> bool:
    if task.is_dialogue or "asr" not in config.tasks:
        return False
    asr = resolve_task("asr", config)
    reads_audio = [part.modality for part in asr.conditions] == ["audio"]
    has_text = any(part.tokenizer == "text" for part in task.parts[:-1])
    return reads_audio and has_text and asr.targets[-1].tokenizer == "text"
