"""The `model:` section of an audio LLM."""

from dataclasses import dataclass

from speechlm.config.model import ModelConfig


@dataclass(frozen=True, kw_only=True)
class AudioLLMConfig(ModelConfig):
    """A published audio LLM, such as Qwen2-Audio, Voxtral, Granite Speech or Qwen3-ASR."""

    freeze_encoder: bool | None = None
    """Keep the audio encoder as it is. Unset: only under `lora`. The projector always trains."""

    # What a causal LM may add, and transformers could not load.
    bidirectional_conditions = False
    ctc_weight = 0.0
