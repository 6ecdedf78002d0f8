"""A pretrained model's architecture, narrow enough to build and try in a moment."""

import math
import re
from typing import Any

import torch
from transformers import PreTrainedConfig

from speechlm.config import ModelConfig
from speechlm.nn.backbones import plain_settings
from speechlm.nn.sources import auto_model

MOST_PARAMETERS = 300_000_000
TOKENS = 128
HEADS = 2
# Heads keep their size, on which too many other settings depend. These shrink with their number.
SCALED = re.compile(
    r"(hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_size|embedding_dim|embed_proj_dim"
    r"|^dim|lru_width|d_ssm|(?<!index_n_)heads|n_head)$"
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


def working_miniature(hf_config: Any, config: ModelConfig) -> Any:
    """None if transformers cannot run it, which says nothing of the model at its full size."""
    kind = auto_model(config)
    # The parts that see or hear may not shrink, and take no part.
    return _working(hf_config, kind) or _working(hf_config.get_text_config(), kind)


def some_ids(backbone: Any) -> torch.Tensor:
    """Past the first, which are often special, and more than a recurrent layer's chunk."""
    return torch.arange(8, 32) % len(backbone.get_input_embeddings().weight)


@torch.random.fork_rng(devices=[])
def _working(hf_config: Any, kind: Any) -> Any:
    try:
        small = miniature(hf_config)
        with torch.device("meta"):
            if kind.from_config(small).num_parameters() > MOST_PARAMETERS:
                return None
        torch.default_generator.manual_seed(0)
        backbone = kind.from_config(small, dtype=torch.float32).eval()
        for parameter in backbone.parameters():
            if not parameter.any():  # A gate that starts at 0 would hide its branch.
                torch.nn.init.normal_(parameter, std=0.1)
        if not hf_config.is_encoder_decoder:
            backbone(input_ids=some_ids(backbone)[None], use_cache=False)
    except Exception:
        return None
    return backbone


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
