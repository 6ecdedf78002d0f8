"""Llama and its near kin in few kernels, whose number bounds a small batch on an accelerator."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, silu

from speechlm.devices import is_out_of_memory
from speechlm.nn.attention import Attend
from speechlm.nn.cache import Extension
from speechlm.nn.cpu.llama import has_hooks

logger = logging.getLogger(__name__)

# Each row has a matrix of its own, and with more rows the products' time is all that counts.
MOST_ROWS = 1024
# Our kernel multiplies row by row, so with more the matrix library is faster.
MOST_TRITON_ROWS = 2
TRIES_TRITON = True
# The modules of these alone: one from elsewhere, such as a plug-in's, may compute anything.
_KNOWN = {
    *(f"transformers.models.{x}.modeling_{x}" for x in ("llama", "mistral", "qwen2", "qwen3")),
    *(f"torch.nn.modules.{x}" for x in ("activation", "container", "linear", "sparse")),
    *("transformers.activations", "speechlm.nn.cpu.linear", "speechlm.nn.cpu.llama"),
}


def fuse_llamas(model: Any) -> None:
    """For a model whose weights no longer change or move."""
    for body in (one for one in model.modules() if hasattr(one, "rotary_emb")):
        is_known = all(type(one).__module__ in _KNOWN for one in body.modules())
        if is_known and all("SiLU" in repr(layer.mlp.act_fn) for layer in body.layers):
            body.fused = FusedLlama(body)


def decodes_fused(body: nn.Module, embeddings: Tensor) -> bool:
    is_decoding = len(embeddings) <= MOST_ROWS and torch.is_inference_mode_enabled()
    return "fused" in vars(body) and is_decoding and not has_hooks(body)


class FusedLlama:
    @torch.no_grad()
    def __init__(self, body: Any) -> None:
        self._layers = list(map(_FusedLayer, body.layers))
        self._rotary, self._norm = body.rotary_emb, body.norm
        size, weight = body.layers[0].self_attn.head_dim, body.norm.weight
        self._same = torch.eye(size, dtype=weight.dtype, device=weight.device)
        low, high = self._same.chunk(2, dim=1)
        self._turned = torch.cat([-high, low], dim=1)
        self._has_triton = TRIES_TRITON

    def __call__(self, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        cos, sin = (table.transpose(0, 1) for table in self._rotary(embeddings, positions[None]))
        if self._has_triton and isinstance(attend, Extension):
            rows, rotary = embeddings.clone(), (cos.contiguous(), sin.contiguous())
            try:
                # Triton launches on the current device.
                with torch.accelerator.device_index(rows.device.index):
                    for layer in self._layers:
                        layer.step(rows, rotary, positions, attend)
                return _normed(self._norm, rows)
            except Exception as error:  # It needs a C compiler, and has no narrower class.
                if is_out_of_memory(error):
                    raise
                cause = str(error).strip().partition("\n")[0]
                logger.info(f"Triton cannot run here, so decoding takes torch's kernels: {cause}")
                self._has_triton = False
        # As a matrix, a row's rotary position takes one product in each layer.
        rotations, rows = torch.addcmul(self._same * cos, self._turned, sin), embeddings.clone()
        for layer in self._layers:
            layer.add_to(rows, rotations, attend)
        return _normed(self._norm, rows)


class _FusedLayer:
    def __init__(self, layer: Any) -> None:
        self._layer, own, mlp = layer, layer.self_attn, layer.mlp
        self._qkv = _joined([own.q_proj, own.k_proj, own.v_proj])
        self._gated = _joined([mlp.gate_proj, mlp.up_proj])
        self._heads = [len(one.weight) // own.head_dim for one in (own.q_proj, own.k_proj)]
        self._head_weights = None
        if hasattr(own, "q_norm"):
            pairs = zip((own.q_norm, own.k_norm), self._heads, strict=True)
            self._head_weights = torch.cat([norm.weight.expand(n, -1) for norm, n in pairs])

    def add_to(self, rows: Tensor, rotations: Tensor, attend: Attend) -> None:
        layer, own = self._layer, self._layer.self_attn
        projected = linear(_normed(layer.input_layernorm, rows), *self._qkv)
        heads, value = projected.unflatten(1, (-1, own.head_dim)).split(sum(self._heads), dim=1)
        if self._head_weights is not None:
            heads = rms_norm(heads, [own.head_dim], eps=own.q_norm.variance_epsilon)
            heads *= self._head_weights
        query, key = heads.bmm(rotations).split(self._heads, dim=1)
        self._add_rest(rows, attend(own, query, key, value, own.scaling).flatten(1))

    def step(self, rows: Tensor, rotary: Any, places: Tensor, cache: Extension) -> None:
        """As `add_to`, for one new token of each slot, in Triton's kernels."""
        from speechlm.nn.llama_kernels import attend, project

        layer, own, down = self._layer, self._layer.self_attn, self._layer.mlp.down_proj
        if len(rows) > MOST_TRITON_ROWS:
            projected = linear(_normed(layer.input_layernorm, rows), *self._qkv)
            self._add_rest(rows, attend(projected, rotary, own, places, *cache.layers[own]))
            return
        projected = project(rows, *self._qkv, norm=layer.input_layernorm)
        attended = attend(projected, rotary, own, places, *cache.layers[own])
        project(attended, own.o_proj.weight, own.o_proj.bias, onto=rows)
        inner = project(rows, *self._gated, norm=layer.post_attention_layernorm, gated=True)
        project(inner, down.weight, down.bias, onto=rows)

    def _add_rest(self, rows: Tensor, attended: Tensor) -> None:
        layer = self._layer
        _add_product(rows, layer.self_attn.o_proj, attended)
        gate, up = linear(_normed(layer.post_attention_layernorm, rows), *self._gated).chunk(2, 1)
        _add_product(rows, layer.mlp.down_proj, silu(gate).mul_(up))


def _joined(layers: Sequence[nn.Linear]) -> list[Tensor]:
    """Their weight and any bias. Each layer's own become views, so no memory is added."""
    wholes = []
    for name in ("weight",) if layers[0].bias is None else ("weight", "bias"):
        parts = [getattr(layer, name) for layer in layers]
        wholes.append(torch.cat(parts))
        for part, view in zip(parts, wholes[-1].split([*map(len, parts)]), strict=True):
            part.data = view
    return wholes


def _normed(norm: Any, rows: Tensor) -> Tensor:
    return rms_norm(rows, rows.shape[1:], norm.weight, norm.variance_epsilon)


def _add_product(rows: Tensor, layer: nn.Linear, inputs: Tensor) -> None:
    rows.addmm_(inputs, layer.weight.T)
    if layer.bias is not None:
        rows += layer.bias
