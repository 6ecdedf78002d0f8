"""Any of transformers' causal LMs at a tiny size, and our losses beside its own."""

import copy

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM

from speechlm.config import load_config
from speechlm.data.packing import pack
from speechlm.models.causal_lm.config import CausalConfig
from speechlm.models.preflight import check_model, network_over
from speechlm.nn.loss import sum_losses
from speechlm.nn.miniature import miniature
from speechlm.nn.scores import token_scores
from speechlm.sequence.builder import Target, TokenSequence

LENGTHS = [23, 2, 14]
LAYERS = 4
# All shorter than the longest sequence.
REACHES = {"sliding_window": 6, "window_size": 6, "attention_window_size": 6, "local_attention": 6}
REACHES |= {"keep_window_size": 6, "attention_chunk_size": 8, "floor_scale": 4, "index_topk": 8}
REACHES |= {"num_kv_shared_layers": 2}

PACKED = {
    "plain": "llama qwen2 qwen3 olmo2 phi3 smollm3 gpt_neox",
    "learnt positions": "gpt2 opt gpt_bigcode",
    "scaled embeddings or logits": "gemma granite cohere ctrl",
    "experts": "mixtral qwen3_moe phimoe olmoe",
    "latent attention": "deepseek_v3",
}
PADDED = {
    "windows": "mistral gemma3_text olmo3 cohere2 exaone4 gpt_neo",
    "a window under text_config": "gemma3",
    "soft caps": "gemma2",
    "sinks": "gpt_oss",
    "chunks, and a scale by position": "llama4_text",
    "ALiBi": "bloom mpt",
    "attention that cannot be replaced": "falcon xglm",
    "sparse attention": "deepseek_v32",
    "recurrent": "mamba mamba2 rwkv",
    "hybrid": "qwen3_5_text falcon_h1 lfm2 recurrent_gemma",
}
CHANGES = {
    "bloom": {"n_layer": LAYERS},
    "gemma2": {"attn_logit_softcapping": 0.5},
    "granite": {"attention_multiplier": 0.1, "logits_scaling": 2.0},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "mixtral": {"router_jitter_noise": 0.1},
    "rwkv": {"rescale_every": 0},
}
KINDS = {
    kind: group is PACKED for group in (PACKED, PADDED) for kind in " ".join(group.values()).split()
}


def tiny_config(kind, **changes):
    settings = miniature(hf_config := AutoConfig.for_model(kind, **changes)).to_dict()
    for part in (settings, *(one for one in settings.values() if isinstance(one, dict))):
        depth = hf_config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
        if (layers := part.get(depth) or 0) > LAYERS:
            part[depth] = LAYERS
            for key, value in part.items():
                if isinstance(value, list) and len(value) == layers:
                    part[key] = _varied(value)
        part.pop("per_layer_config", None)  # It follows from `layer_types`.
        part |= {key: reach for key, reach in REACHES.items() if part.get(key)}
        part |= dict.fromkeys(part.keys() & {"initializer_range", "init_std"}, 0.1)
    text = settings.get("text_config") or settings
    text |= {"is_decoder": True} if "is_decoder" in text else {}
    return type(hf_config)(**settings)


def _varied(by_layer):
    """Every kind of layer, in turn."""
    kinds = [one for number, one in enumerate(by_layer) if one not in by_layer[:number]]
    return (kinds * LAYERS)[:LAYERS]


def build(hf_config, **settings):
    """Our network, and transformers' own model with the same weights and its plainest attention."""
    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(copy.deepcopy(hf_config), attn_implementation="eager")
    backbone = AutoModelForCausalLM.from_config(copy.deepcopy(hf_config))
    for parameter in theirs.parameters():  # A gate that starts at 0 would hide its branch.
        parameter.data += 0.02 * torch.randn_like(parameter)
    backbone.load_state_dict(theirs.state_dict())
    ours = network_over(backbone.eval(), CausalConfig(pretrained=hf_config.model_type, **settings))
    return ours, theirs.eval()


def check_config(folder, hf_config, *overrides):
    """The folder holds no weights and no tokenizer."""
    hf_config.save_pretrained(folder)
    (folder / "config.yaml").write_text(f"model: {{pretrained: '{folder}'}}")
    check_model(load_config(folder / "config.yaml", overrides))


def texts():
    generator = np.random.default_rng(0)
    return [generator.integers(8, 100, (length + 1, 1)) for length in LENGTHS]


def their_losses(model):
    ids = [torch.from_numpy(text[:, 0]) for text in texts()]
    logits = [model(input_ids=one[None, :-1], use_cache=False).logits[0] for one in ids]
    pairs = zip(logits, ids, strict=True)
    return torch.stack([cross_entropy(x, one[1:], reduction="sum") for x, one in pairs])


def our_losses(model, chosen=slice(None), spans=None):
    sequences = [
        TokenSequence([model.vocabulary.rows("text", text[:-1])], [Target("text", 0, text[1:])])
        for text in texts()[chosen]
    ]
    packed, output = pack(sequences, model.vocabulary, range(len(LENGTHS))[chosen]), ()
    for span in spans or [range(len(model.layers()))]:
        output = model.run_layers(packed, span, output)
    own = model.head("text", output["text"])[:1]  # Without our end token.
    cells = packed.labels["text"].cells.to(model.device)
    return sum_losses({"text": token_scores(own, cells)}, packed, {}).loss


def gradient(losses, backbone):
    trained = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    found = torch.autograd.grad(losses.sum(), trained, materialize_grads=True)
    return torch.cat([one.flatten() for one in found])
