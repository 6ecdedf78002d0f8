"""Where a model's pretrained parts come from: their source, or an export's description."""

from typing import Any

import torch
from transformers import AutoConfig
from transformers.initialization import no_init_weights

from speechlm.config.schema import BadSetting, KeyPath
from speechlm.tokenizers import pretrained

PRETRAINED: KeyPath = ("model", "pretrained")


class Sources:
    def __init__(self, architectures: dict[str, Any] | None = None) -> None:
        """With `architectures`, nothing is fetched, and the weights are left to be loaded."""
        self.fetches = architectures is None
        self.architectures = dict(architectures or {})

    def backbone(self, name: str, kind: Any, *, is_whisper: bool = False) -> Any:
        if not self.fetches:
            return self.stored("backbone", kind)
        with pretrained.loading_source(name, PRETRAINED):
            layout = AutoConfig.from_pretrained(name, trust_remote_code=False)
            if (layout.model_type == "whisper") != is_whisper:
                family = "causal_lm or masked_lm" if is_whisper else "whisper"
                raise BadSetting(
                    PRETRAINED, f"is a {layout.model_type} model; set model.family to {family}."
                )
            self.describe("backbone", layout)
            return pretrained.source_network(name, layout, kind)

    def describe(self, part: str, layout: Any) -> None:
        self.architectures[part] = layout.to_dict() | {"_name_or_path": "", "dtype": "float32"}

    def stored(self, part: str, kind: Any) -> Any:
        layout = AutoConfig.for_model(**self.architectures[part])
        with no_init_weights(), pretrained.quiet():
            network = kind.from_config(layout, dtype=torch.float32)
        network.tie_weights()
        return network
