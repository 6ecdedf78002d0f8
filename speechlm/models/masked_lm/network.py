"""A pretrained masked LM: each position sees its whole example, and no end token is predicted."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from speechlm.models.causal_lm.pretrained import PretrainedLM
from speechlm.nn import probe
from speechlm.sequence.task import ASSISTANT
from speechlm.uploading import on_device


class MaskedNetwork(PretrainedLM):
    def _head_size(self, tokenizer: str) -> int:
        return 0

    def _new_ctc_head(self) -> None:
        return None

    def _can_pack(self, context: int) -> bool:
        return probe.can_pack(self.backbone, True, context)

    def two_way(self, lengths: Sequence[int], prefixes: Sequence[int]) -> Sequence[int]:
        return lengths

    def _extra_inputs(
        self, positions: Tensor, lengths: list[int], prefixes: list[int]
    ) -> dict[str, Tensor]:
        if getattr(self.backbone.config, "type_vocab_size", 0) < 2:
            return {}
        in_target = positions >= torch.from_numpy(np.repeat(prefixes, lengths))
        return {"token_type_ids": on_device(in_target.long(), self.device)}

    def _end_rows(self) -> list[int]:
        """The assistant's marker stands for [SEP]."""
        return [*super()._end_rows(), self.vocabulary.marker_row(ASSISTANT, "text").item()]
