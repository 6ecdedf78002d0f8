"""A pretrained model's architecture, narrow enough to build and try in a moment."""

import math
import re
from typing import Any

from transformers import PreTrainedConfig

from speechlm.nn.backbones import plain_settings

TOKENS = 128
HEADS = 2
# Heads keep their size, on which too many other settings depend. These shrink with their number.
SCALED = re.compile(
    r"(hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_size|embedding_dim|embed_proj_dim"
    r"|lru_width|d_ssm|(?<!index_n_)heads|n_head)$"
)
# By the ending of a setting, its largest value.
LIMITS = {
    r"vocab_size\w*": TOKENS,
    r"intermediate\w*|ffn\w*|d_ff|dff|inner|lora_rank|mlp_dim": 32,
    r"d_state|state_size|chunk_size(?<!attention_chunk_size)": 16,
    r"experts_per_tok\w*|moe_top_?k|moe_k|top_k\w*": 2,
    r"experts|expert_num": 4,
    r"n_groups?|topk_group|o_groups": 1,
}


def miniature(hf_config: Any) -> Any:
    """A transformers config with every layer, each of its own kind."""
    return type(hf_config)(**_shrunk(hf_config))


def _shrunk(hf_config: Any) -> dict[str, Any]:
    sizes, settings = plain_settings(hf_config), hf_config.to_dict()
    settings.pop("quantization_config", None)
    heads, width = sizes.get("num_attention_heads"), sizes.get("hidden_size")
    share = HEADS / heads if isinstance(heads, int) else 128 / width if width else 1
    for key, value in settings.items():
        is_part = isinstance(part := vars(hf_config).get(key), PreTrainedConfig)
        settings[key] = _shrunk(part) if is_part else _smaller(key, value, share)
    if settings.get("hidden_size", 0) % 8 and settings.keys() & {"head_dim", "v_head_dim"}:
        settings["hidden_size"] = 64  # The kernel for experts needs aligned rows.
    return settings


def _smaller(key: str, value: Any, share: float) -> Any:
    if isinstance(value, list):
        return [_smaller(key, one, share) for one in value]
    if isinstance(value, dict):
        return {name: _smaller(str(name), one, share) for name, one in value.items()}
    if type(value) is not int:
        return value
    if key.endswith(("token_id", "token_index")):
        return min(value, TOKENS - 1)
    for ending, limit in LIMITS.items():
        if re.search(f"({ending})$", key):
            return min(value, limit)
    return math.ceil(round(value * min(share, 1), 6)) if SCALED.search(key) else value
