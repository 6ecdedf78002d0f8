"""A worked example of a plug-in: a family of models and a metric. conf/z_loss.yaml uses both."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import speechlm
from speechlm.config.schema import setting
from speechlm.models.causal_lm import CausalLM
from speechlm.models.causal_lm.config import CausalConfig
from speechlm.scoring.metrics import TextMetric

if TYPE_CHECKING:  # Every stage loads this file, and most have no use for torch.
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class ZLossConfig(CausalConfig):
    z_loss_weight: float = setting(1e-4, low=0)


@speechlm.register("z_loss")
class ZLossLM(CausalLM):
    """A causal LM whose softmax normaliser is drawn towards 1, so that its logits cannot drift."""

    Config = ZLossConfig

    def penalty(self, logits: "Tensor") -> "Tensor":
        return self.config.z_loss_weight * logits.float().logsumexp(dim=-1).square()


@speechlm.register("length_error")
class LengthError(TextMetric):
    """How many words too many or too few, as a share of the references' words."""

    label = "length error"
    unit = "%"

    def statistics(self, reference: str, hypothesis: str) -> tuple[int, int]:
        words = len(reference.split())
        return abs(len(hypothesis.split()) - words), words
