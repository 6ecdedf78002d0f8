"""The `model:` section of a masked LM."""

from dataclasses import dataclass

from speechlm.config.model import ModelConfig
from speechlm.config.schema import setting


@dataclass(frozen=True, kw_only=True)
class MaskedConfig(ModelConfig):
    """A pretrained model such as BERT, which fills in the masks of a text."""

    mask_share: float = setting(0.3, low=1e-3, high=1)
    """The share of the target that is masked."""
