"""Where a model's pretrained parts come from: their source, or an export's description."""

from typing import Any

import torch
import transformers
from transformers import AutoConfig
from transformers.initialization import no_init_weights

from speechlm.config import ModelConfig
from speechlm.config.schema import BadSetting, KeyPath
from speechlm.registry import FAMILIES
from speechlm.tokenizers import pretrained

PRETRAINED: KeyPath = ("model", "pretrained")


class Sources:
    def __init__(self, architectures: dict[str, Any] | None = None) -> None:
        """With `architectures`, nothing is fetched, and the weights are left to be loaded."""
        self.fetches = architectures is None
        self.architectures = dict(architectures or {})

    def backbone(self, config: ModelConfig) -> Any:
        kind, name = auto_model(config), str(config.pretrained)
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


def auto_model(config: ModelConfig) -> Any:
    return getattr(transformers, FAMILIES[config.family].auto_class)


def backbone_config(config: ModelConfig) -> Any:
    """The transformers config of `config.pretrained`, which the family must be able to load."""
    name = str(config.pretrained)
    with pretrained.loading_source(name, PRETRAINED):
        hf_config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = hf_config.model_type
    families = [family for family in FAMILIES if FAMILIES[family].can_load(hf_config)]
    if not families:
        raise BadSetting(
            PRETRAINED,
            f"is a {kind} model, which is no causal LM, masked LM, audio LLM or Whisper. "
            "Choose another.",
        )
    if config.family not in families:
        raise BadSetting(
            PRETRAINED, f"is a {kind} model; set model.family to {' or '.join(families)}."
        )
    if hasattr(hf_config, "rescale_every"):
        hf_config.rescale_every = 0  # Outside its training mode, RWKV would divide its weights.
    return hf_config
