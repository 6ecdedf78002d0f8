"""Taking any transformers language model apart: its body, its layers and its head."""

from typing import Any

import torch
from torch import Tensor, nn

from speechlm.config.schema import BadSetting
from speechlm.model.attention import IMPLEMENTATION, Attend, packed_attention
from speechlm.model.padding import padded
from speechlm.model.sources import PRETRAINED
from speechlm.tokenizers.pretrained import quiet

PROBE_LENGTHS = [5, 3, 7]
PROBE_TOLERANCE = 1e-3


def body(backbone: Any) -> Any:
    """All but the head."""
    return getattr(backbone.base_model, "decoder", backbone.base_model)


def layer_stack(backbone: Any) -> tuple[nn.Module, str]:
    """The module that holds the layers, and their name there."""
    holders = [body(backbone)]
    for holder in holders:  # Breadth first: a layer may hold lists of its own.
        for name, child in holder.named_children():
            if isinstance(child, nn.ModuleList) and len(child):
                return holder, name
            holders.append(child)
    raise BadSetting(PRETRAINED, "has no list of layers. Choose another model.")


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
    rows = {"inputs_embeds": embeddings, "position_ids": positions, **extras}
    batch = {name: tensor[None] for name, tensor in rows.items()}
    return inner(**batch, attend=attend, use_cache=False)[0].squeeze(0)


def set_attention(backbone: Any, implementation: str) -> None:
    with quiet():
        backbone.set_attn_implementation(implementation)


@torch.no_grad()
def can_pack(backbone: Any, is_masked: bool, context: int) -> bool:
    """Tries it: packed sequences must give the logits that transformers gives for each alone."""
    table, inner = backbone.get_input_embeddings(), body(backbone)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(len(table.weight), (sum(PROBE_LENGTHS),), generator=generator)
    expected = torch.cat([backbone(one[None]).logits[0] for one in ids.split(PROBE_LENGTHS)])

    def matches(logits: Tensor) -> bool:
        error = (logits - expected[: len(logits)]).abs().max()
        return bool(error < PROBE_TOLERANCE * expected.std())

    if not is_masked and not matches(backbone(ids[None, :2]).logits[0]):
        raise BadSetting(PRETRAINED, "looks ahead; set model.family to masked_lm.")
    calls = []
    attention = packed_attention(PROBE_LENGTHS, ids.device, PROBE_LENGTHS if is_masked else None)

    def attend(*arguments: Any) -> Tensor:
        calls.append(arguments[0])
        return attention(*arguments)

    own = backbone.config._attn_implementation
    # A probe is too short to show a window.
    windows = (
        getattr(backbone.config, k, None) for k in ("sliding_window", "attention_chunk_size")
    )
    if all((window or context) >= context for window in windows):
        positions = torch.cat([torch.arange(length) for length in PROBE_LENGTHS])
        try:
            set_attention(backbone, IMPLEMENTATION)
            hidden = run_packed(inner, table(ids), positions, attend)  # type: ignore[arg-type]
            if calls and matches(head_logits(backbone, hidden)):
                return True
        except Exception:  # Models refuse an attention or an argument in many ways.
            pass
        set_attention(backbone, own)
    if not matches(head_logits(backbone, padded(PROBE_LENGTHS)(inner, inputs_embeds=table(ids)))):
        raise BadSetting(
            PRETRAINED, "gives other logits from embeddings than from ids. Choose another model."
        )
    return False
