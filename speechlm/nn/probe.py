"""Finding, by trial, a way to run a pretrained backbone that gives transformers' own logits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from speechlm.config.schema import BadSetting, leaves
from speechlm.nn.attention import IMPLEMENTATION, packed_attention
from speechlm.nn.backbones import body, head_logits, run_packed, set_attention, text_settings
from speechlm.nn.cache import KeyValueCache
from speechlm.nn.padding import padded
from speechlm.nn.sources import PRETRAINED

LENGTHS = [5, 3, 7]
TOLERANCE = 1e-3
# Settings past which attention changes, by their ending. A probe is too short to show that.
REACHES = "window", "window_size", "local_attention", "attention_chunk_size", "floor_scale"
# Within those, these kinds of layer see all earlier tokens.
PLAIN_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}


def are_alike(logits: Tensor, expected: Tensor) -> bool:
    if logits.shape != expected.shape:
        return False
    return not expected.numel() or bool(
        (logits - expected).abs().max() <= TOLERANCE * expected.std()
    )


def refusal(backbone: Any, problem: str) -> BadSetting:
    return BadSetting(PRETRAINED, f"is a {backbone.config.model_type} model, which {problem}")


def check_context(backbone: Any, context: int) -> None:
    settings = text_settings(backbone.config)
    # XLNet has no limit, and says so with -1.
    if 0 < (limit := settings.get("max_position_embeddings") or 0) < context:
        raise refusal(backbone, f"takes {limit} positions. Set model.max_length to that or less.")
    rope = settings.get("rope_parameters") or {}
    for one in (rope, *rope.values()):  # There may be one for each type of layer.
        is_long = isinstance(one, dict) and one.get("rope_type") == "longrope"
        if is_long and context > (limit := one["original_max_position_embeddings"]):
            raise refusal(
                backbone,
                f"changes its rotary positions for a whole batch once one example passes {limit}. "
                "Set model.max_length to that or less.",
            )


def check_head(backbone: Any, tokens: int) -> None:
    """The end token's logit follows the backbone's own, so their number must be right."""
    if (outputs := len(backbone.get_output_embeddings().weight)) != tokens:
        raise refusal(backbone, f"embeds {tokens} tokens but predicts {outputs}. Choose another.")


@torch.no_grad()
def can_pack(backbone: Any, is_masked: bool, context: int) -> bool:
    """Otherwise it can be padded, or this raises."""
    try:
        probes = [_Probe(backbone, is_masked, seed) for seed in (0, 1)]
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise refusal(backbone, f"does not run on text alone ({cause}). Choose another.") from None
    if not is_masked and not _passes(_Probe.is_causal, probes):
        raise refusal(backbone, "looks ahead. Choose another, or set model.family to masked_lm.")
    if not is_masked and not _passes(_Probe.keeps_width, probes):
        raise refusal(backbone, "embeds at another width than it predicts from. Choose another.")
    if _sees_everything(text_settings(backbone.config), context):
        own = backbone.config.get_text_config()._attn_implementation
        if _passes(_Probe.packs, probes) and (is_masked or _passes(_Probe.decodes, probes)):
            return True
        set_attention(backbone, own)
    if not _passes(_Probe.pads, probes):
        raise refusal(
            backbone,
            "gives other logits from a padded batch of embeddings than from each text's ids. "
            "Audio has no ids, so choose another.",
        )
    return False


def _sees_everything(settings: dict[str, Any], context: int) -> bool:
    reaches = (value for path, value in leaves(settings) if str(path[-1]).endswith(REACHES))
    is_short = any(isinstance(reach, int) and 0 < reach < context for reach in reaches)
    is_sparse = any(value for key, value in settings.items() if key.startswith("index_topk"))
    return not is_short and not is_sparse and set(settings.get("layer_types") or ()) <= PLAIN_LAYERS


def _passes(trial: Callable[["_Probe"], bool], probes: list["_Probe"]) -> bool:
    """One text will do: in another, rounding may tip a router's choice between two experts."""
    try:
        return any(map(trial, probes))
    except Exception:  # Models refuse an attention or an argument in many ways.
        return False


class _Probe:
    def __init__(self, backbone: Any, is_masked: bool, seed: int) -> None:
        self._backbone, self._body, self._is_masked = backbone, body(backbone), is_masked
        table, generator = backbone.get_input_embeddings(), torch.Generator().manual_seed(seed)
        # The lowest and highest ids tend to be marks, which a model may treat apart.
        size = len(table.weight)
        self._ids = torch.randint(size // 4, size // 2 + 1, (sum(LENGTHS),), generator=generator)
        self._expected = torch.cat([self._own(one) for one in self._ids.split(LENGTHS)])
        # Like audio, these are no token's exactly. Some models search their table for the ids.
        self._rows = table(self._ids[None])[0] * (1 + 1e-6)
        self._positions = torch.cat([torch.arange(length) for length in LENGTHS])

    def is_causal(self) -> bool:
        return are_alike(self._own(self._ids[:2]), self._expected[:2])

    def keeps_width(self) -> bool:
        """Our embeddings and heads have one width."""
        hidden = self._body(input_ids=self._ids[None], use_cache=False)[0]
        return hidden.shape[-1] == self._rows.shape[-1]

    def pads(self) -> bool:
        return self._gives(padded(LENGTHS)(self._body, inputs_embeds=self._rows))

    def packs(self) -> bool:
        attention = packed_attention(LENGTHS, self._ids.device, LENGTHS * self._is_masked or None)
        calls = []

        def attend(*arguments: Any) -> Tensor:
            calls.append(arguments[0])
            return attention(*arguments)

        set_attention(self._backbone, IMPLEMENTATION)
        hidden = run_packed(self._body, self._rows, self._positions, attend)
        return bool(calls) and self._gives(hidden)

    def decodes(self) -> bool:
        """A recurrent layer may keep packed sequences apart, but our cache lacks its state."""
        last = np.cumsum(LENGTHS) - 1
        prompts = np.setdiff1d(np.arange(sum(LENGTHS)), last)
        cache = KeyValueCache(self._ids.device)
        cache.reserve(len(LENGTHS), max(LENGTHS))
        attend = cache.add([length - 1 for length in LENGTHS])
        run_packed(self._body, self._rows[prompts], self._positions[prompts], attend)
        _, places, visible = map(torch.from_numpy, cache.plan_step())
        hidden = run_packed(self._body, self._rows[last], places, cache.extend(places, visible))
        return are_alike(head_logits(self._backbone, hidden), self._expected[last])

    def _own(self, ids: Tensor) -> Tensor:
        return self._backbone(input_ids=ids[None], use_cache=False).logits[0]

    def _gives(self, hidden: Tensor) -> bool:
        return are_alike(head_logits(self._backbone, hidden), self._expected)
