"""Taking a transformers audio LLM apart, into a plain causal LM and what hears."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast

from speechlm.nn.audio_encoders import ClipByClip
from speechlm.nn.scores import recomputed
from speechlm.tokenizers.pretrained import quiet
from speechlm.uploading import on_device


def merge_adapters(whole: Any) -> None:
    """Some are published with LoRA weights beside their own, which transformers has loaded."""
    for name, module in list(whole.named_modules()):
        if hasattr(module, "get_delta_weight"):
            module.merge()
            whole.set_submodule(name, module.get_base_layer())


def language_model(whole: Any) -> Any:
    """With the same modules, and so the same weights."""
    body = whole.base_model.language_model
    with torch.device("meta"), quiet():
        model = AutoModelForCausalLM.from_config(body.config)
    model.model, model.lm_head, model.config = body, whole.lm_head, body.config
    return model


def _batch_norm(norm: Any, values: Tensor) -> Tensor:
    """Its statistics stay in fp32 when the weights do not, and torch takes no such mixture."""
    mean, variance = (one.to(values.dtype) for one in (norm.running_mean, norm.running_var))
    return batch_norm(values, mean, variance, norm.weight, norm.bias, eps=norm.eps)


class _NoLanguageModel(nn.Module):
    """Returns the embeddings that it is given, in which the audio has taken its places."""

    def forward(self, inputs_embeds: Tensor, **_: Any) -> BaseModelOutputWithPast:
        return BaseModelOutputWithPast(last_hidden_state=inputs_embeds)


class AudioTower(ClipByClip):
    """The encoder and the projector, run by the model's own `forward`.

    In a batch, some encoders would hear the padding, and a clip's loss depend on its neighbours.
    """

    recomputes = False
    """Whether the backward pass computes the activations again."""

    def __init__(self, whole: Any) -> None:
        """It takes the language model out of `whole`."""
        super().__init__()
        self.model: Any = whole.base_model
        self._width = whole.lm_head.in_features
        stand_in: Any = _NoLanguageModel()
        self.model.language_model = stand_in
        for module in self.model, stand_in:
            module.get_input_embeddings = lambda: self._blank
        for name, parameter in self.named_parameters():  # Whisper's positions are fixed.
            parameter.requires_grad = not name.endswith("embed_positions.weight")
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d):
                module.forward = partial(_batch_norm, module)  # type: ignore[method-assign]

    def encoders(self) -> list[nn.Module]:
        return [part for part in self.model.children() if isinstance(part, PreTrainedModel)]

    def forward(
        self, blank: Tensor, clips: list[np.ndarray], inputs: Callable[[np.ndarray], dict[str, Any]]
    ) -> Tensor:
        """`blank` holds a row of zeros for each position. `inputs` is the processor's."""
        heard = []
        for clip in clips:
            given = inputs(clip)
            recomputes = self.recomputes and torch.is_grad_enabled()
            heard.append(recomputed(self._hear, given) if recomputes else self._hear(given))
        return blank + torch.cat(heard)[: len(blank)]

    def _hear(self, inputs: dict[str, Tensor]) -> Tensor:
        weight = next(self.parameters())
        inputs = {
            name: on_device(x, weight.device, weight.dtype if x.is_floating_point() else x.dtype)
            for name, x in inputs.items()
        }
        return self.model(**inputs).last_hidden_state[0]

    def _blank(self, ids: Tensor) -> Tensor:
        return next(self.parameters()).new_zeros(*ids.shape, self._width)
