"""Taking any transformers language model apart: its body, its layers and its head."""

from typing import Any

from torch import Tensor, nn

from speechlm.config.schema import BadSetting
from speechlm.nn.attention import Attend
from speechlm.nn.cpu.llama import decode_directly, decodes_directly
from speechlm.nn.fused_llama import decodes_fused
from speechlm.nn.sources import PRETRAINED
from speechlm.tokenizers.pretrained import quiet


def plain_settings(hf_config: Any) -> dict[str, Any]:
    """Also under transformers' common names. As attributes, those that vary by layer raise."""
    own = hf_config.to_dict()
    return own | {name: own[key] for name, key in hf_config.attribute_map.items() if key in own}


def text_settings(hf_config: Any) -> dict[str, Any]:
    """A model that also sees or hears keeps its language model's config apart."""
    return plain_settings(hf_config.get_text_config())


def body(backbone: Any) -> Any:
    """All but the head."""
    base = backbone.base_model
    if base is backbone:  # Llama 4 gives its base the wrong name.
        base = getattr(backbone, "model", base)
    return getattr(base, "decoder", base)


def layers(backbone: Any) -> list[nn.Module]:
    holders = [getattr(body(backbone), "language_model", body(backbone))]
    for holder in holders:  # Breadth first: a layer may hold lists of its own.
        for child in holder.children():
            if isinstance(child, nn.ModuleList) and len(child):
                return list(child)
            holders.append(child)
    kind = backbone.config.model_type
    raise BadSetting(PRETRAINED, f"is a {kind} model, which has no list of layers. Choose another.")


class _Hidden(tuple):
    """Stands in for the body's output."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # ZeRO-3 would take this for a named tuple.
            raise AttributeError(name)
        return self[0] if name == "last_hidden_state" else None


def head_logits(backbone: Any, hidden: Tensor) -> Tensor:
    """Through the model's own code, which may transform, scale or cap them."""
    inner = body(backbone)
    inner.forward = lambda *_, **__: _Hidden([hidden[None]])
    try:
        return backbone(inputs_embeds=hidden[None]).logits[0]
    finally:
        del inner.forward


def run_packed(
    inner: Any, embeddings: Tensor, positions: Tensor, attend: Attend, **extras: Tensor
) -> Tensor:
    if decodes_directly(inner, embeddings):
        return decode_directly(inner, embeddings, positions, attend, **extras)
    if not extras and decodes_fused(inner, embeddings):
        return inner.fused(embeddings, positions, attend)
    batch = {name: tensor[None] for name, tensor in {"position_ids": positions, **extras}.items()}
    # Given a view, the first layer would be compiled apart from the others.
    batch["inputs_embeds"] = embeddings[None].clone()
    return inner(**batch, attend=attend, use_cache=False)[0].squeeze(0)


def set_attention(backbone: Any, implementation: str) -> None:
    with quiet():
        backbone.set_attn_implementation(implementation)
