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
        hf_config = backbone_config(config)
        self.describe("backbone", hf_config)
        with pretrained.loading_source(name, PRETRAINED):
            return pretrained.source_network(name, hf_config, kind)

    def describe(self, part: str, hf_config: Any) -> None:
        self.architectures[part] = hf_config.to_dict() | {"_name_or_path": "", "dtype": "float32"}

    def stored(self, part: str, kind: Any) -> Any:
        hf_config = AutoConfig.for_model(**self.architectures[part])
        with no_init_weights(), pretrained.quiet():
            network = kind.from_config(hf_config, dtype=torch.float32)
        network.tie_weights()
        return network


def backbone_config(config: ModelConfig) -> Any:
    """The transformers config of `config.pretrained`, which must suit the family."""
    name = str(config.pretrained)
    with pretrained.loading_source(name, PRETRAINED):
        hf_config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = hf_config.model_type
    families = [
        f for f in ("causal_lm", "masked_lm") if type(hf_config) in AUTO_MODELS[f]._model_mapping
    ]
    if kind == "whisper":
        families = ["whisper"]
    elif hf_config.is_encoder_decoder or not families:
        # transformers would load BART's decoder alone as a causal LM.
        raise BadSetting(
            PRETRAINED,
            f"is a {kind} model, which is no causal LM, masked LM or Whisper. Choose another.",
        )
    if config.family not in families:
        raise BadSetting(
            PRETRAINED, f"is a {kind} model; set model.family to {' or '.join(families)}."
        )
    if hasattr(hf_config, "rescale_every"):
        hf_config.rescale_every = 0  # Outside its training mode, RWKV would divide its weights.
    return hf_config
