"""Masked language models, such as BERT."""

from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from speechlm import config as settings
from speechlm.config.score import reference_tables
from speechlm.errors import UserError
from speechlm.models.family import PretrainedFamily
from speechlm.models.masked_lm.config import MaskedConfig
from speechlm.models.masked_lm.layout import MaskedLayout
from speechlm.registry import register
from speechlm.sequence.task import ASSISTANT, Part, Task

if TYPE_CHECKING:
    from speechlm.models.decoder import Decoder
    from speechlm.nn.network import Network


@register("masked_lm")
class MaskedLM(PretrainedFamily):
    Config = MaskedConfig
    layout_class = MaskedLayout
    auto_class = "AutoModelForMaskedLM"
    measures = ("masked", "likelihood")

    def network_class(self) -> "type[Network]":
        from speechlm.models.masked_lm.network import MaskedNetwork

        return MaskedNetwork

    def decoder_class(self) -> "type[Decoder]":
        from speechlm.models.masked_lm.decoder import MaskedDecoder

        return MaskedDecoder

    @classmethod
    def is_default_for(cls, hf_config: dict[str, Any]) -> bool:
        return any(name.endswith("ForMaskedLM") for name in hf_config.get("architectures") or ())

    def task_parts(self, parts: tuple[Part, ...], metrics: Sequence[str]) -> tuple[Part, ...]:
        if "masked" not in reference_tables(metrics).values():
            raise UserError(
                f"the metric masked_accuracy and `model.family: {self.name}` go together. "
                "The built-in task for that family is mlm."
            )
        targets = [part for part in parts if part.role == ASSISTANT]
        if len(targets) > 1 or any(part.tokenizer != "text" for part in parts):
            raise UserError("a masked LM takes texts as conditions, and one text as the target.")
        return parts

    def unused_search_settings(
        self, config: settings.Config, task: Task, modality: str
    ) -> dict[str, str]:
        keys = {field.name for field in fields(settings.SearchConfig)} - {"length_penalty"}
        return dict.fromkeys(keys, "a masked LM fills in each mask with its likeliest token")

    def uses_seed(self, search: settings.SearchConfig) -> bool:
        """It chooses the masks of a test set."""
        return True
