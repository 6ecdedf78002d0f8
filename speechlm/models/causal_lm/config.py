"""The `model:` section of a causal LM."""

from dataclasses import dataclass

from speechlm.config.model import ModelConfig
from speechlm.config.schema import setting


@dataclass(frozen=True, kw_only=True)
class CausalConfig(ModelConfig):
    """A decoder-only model, new or pretrained, for any task."""

    bidirectional_conditions: bool = False
    """Every position of the conditions attends to all of them, later ones too."""
    ctc_weight: float = setting(0.0, low=0, high=0.99)
    """Share of the loss that goes to CTC on the input audio's positions, where text follows."""
    attention_window: int | None = setting(None, low=2, high=4096, sparse=True)
    """For a task with `streaming`: the positions that each attends to, its own among them."""
