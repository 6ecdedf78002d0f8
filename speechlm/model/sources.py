"""Where a model's pretrained parts come from: their source, or an export's description."""

from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSpeechSeq2Seq,
)
from transformers.initialization import no_init_weights

from speechlm.config import ModelConfig
from speechlm.config.schema import BadSetting, KeyPath
from speechlm.tokenizers import pretrained

PRETRAINED: KeyPath = ("model", "pretrained")
AUTO_MODELS: dict[str, Any] = {
    "causal_lm": AutoModelForCausalLM,
    "masked_lm": AutoModelForMaskedLM,
    "whisper": AutoModelForSpeechSeq2Seq,
}


class Sources:
    def __init__(self, architectures: dict[str, Any] | None = None) -> None:
        """With `architectures`, nothing is fetched, and the weights are left to be loaded."""
        self.fetches = architectures is None
        self.architectures = dict(architectures or {})

    def backbone(self, config: ModelConfig) -> Any:
        kind, name = AUTO_MODELS[config.family], str(config.pretrained)
        if not self.fetches:
            return self.stored("backbone", kind)
        layout = backbone_layout(config)
        self.describe("backbone", layout)
        with pretrained.loading_source(name, PRETRAINED):
            return pretrained.source_network(name, layout, kind)

    def describe(self, part: str, layout: Any) -> None:
        self.architectures[part] = layout.to_dict() | {"_name_or_path": "", "dtype": "float32"}

    def stored(self, part: str, kind: Any) -> Any:
        layout = AutoConfig.for_model(**self.architectures[part])
        with no_init_weights(), pretrained.quiet():
            network = kind.from_config(layout, dtype=torch.float32)
        network.tie_weights()
        return network


def backbone_layout(config: ModelConfig) -> Any:
    """The transformers config of `config.pretrained`, which must suit the family."""
    name = str(config.pretrained)
    with pretrained.loading_source(name, PRETRAINED):
        layout = AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = layout.model_type
    families = [
        f for f in ("causal_lm", "masked_lm") if type(layout) in AUTO_MODELS[f]._model_mapping
    ]
    if kind == "whisper":
        families = ["whisper"]
    elif layout.is_encoder_decoder or not families:
        # transformers would load BART's decoder alone as a causal LM.
        raise BadSetting(
            PRETRAINED,
            f"is a {kind} model, which is no causal LM, masked LM or Whisper. Choose another.",
        )
    if config.family not in families:
        raise BadSetting(
            PRETRAINED, f"is a {kind} model; set model.family to {' or '.join(families)}."
        )
    if hasattr(layout, "rescale_every"):
        layout.rescale_every = 0  # Outside its training mode, RWKV would divide its weights.
    return layout
