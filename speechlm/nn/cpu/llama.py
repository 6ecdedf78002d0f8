"""Llama's norm and rotary positions in few passes over memory, which bounds them on a CPU.

The results are those of transformers' own layers, which still run on other devices, in other
precisions and under the compiler.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer, LlamaRMSNorm

from speechlm.nn.cpu.linear import FEWEST_PACKED, CpuLinear, packed, padded_rows
from speechlm.nn.dropout import Site

_QKV, _GATED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def _is_cpu_fp32(hidden: Tensor) -> bool:
    return hidden.is_cpu and hidden.dtype == torch.float32 and not torch.compiler.is_compiling()


def _inverse_rms(rows: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return length.square_().div_(rows.shape[-1]).add_(epsilon).rsqrt_()


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = _inverse_rms(rows, epsilon)
        context.save_for_backward(rows, weight, scale)
        return (rows * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, weight, scale = context.saved_tensors
        width, mean = rows.shape[-1], torch.zeros_like(scale)
        of_rows, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, rows, [width], mean, scale, weight, None, [True, True, False]
        )
        # That fused kernel is for a norm that also centres; this undoes the term for centring.
        return of_rows.add_((gradient @ weight)[..., None] * scale / width), of_weight, None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    result = heads * cos
    (low, high), (new_low, new_high) = heads.chunk(2, dim=-1), result.chunk(2, dim=-1)
    new_low.addcmul_(high, sin, value=-direction)
    new_high.addcmul_(low, sin, value=direction)
    return result


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = context.saved_tensors
        return _rotated(gradient, cos, sin, -1), None, None


class _Norm(LlamaRMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        if not _is_cpu_fp32(hidden_states):
            return super().forward(hidden_states)
        return _Normalise.apply(hidden_states, self.weight, self.variance_epsilon)


class _Attention(LlamaAttention):
    def forward(self, hidden_states: Tensor, *given: Any, **options: Any) -> Any:  # type: ignore[override]
        wanted = options.pop("only_rows", None)
        if not _is_cpu_fp32(hidden_states):
            output, _ = super().forward(hidden_states, *given, **options)
            return output if wanted is None else output.index_select(1, wanted), None
        rows = hidden_states.squeeze(0)
        query = self.q_proj(rows if wanted is None else rows.index_select(0, wanted))
        if wanted is not None:
            query = query.new_zeros(len(rows), query.shape[1]).index_copy_(0, wanted, query)
        query, key, value = (
            x.unflatten(1, (-1, self.head_dim))
            for x in (query, self.k_proj(rows), self.v_proj(rows))
        )
        cos, sin = (table.transpose(0, 1) for table in options["position_embeddings"])
        query, key = (_Rotate.apply(x, cos, sin[..., : self.head_dim // 2]) for x in (query, key))
        attended = options["attend"](self, query, key, value, self.scaling)
        if wanted is not None:
            attended = attended.index_select(0, wanted)
        return self.o_proj(attended.flatten(1))[None], None


class _Layer(LlamaDecoderLayer):
    def forward(self, hidden_states: Tensor, *given: Any, **options: Any) -> Tensor:  # type: ignore[override]
        """The last layer gives only the `wanted_rows`, and just keys and values of the rest."""
        rows, attention = options.get("wanted_rows"), self.self_attn
        if rows is None or attention.layer_idx + 1 < attention.config.num_hidden_layers:
            return super().forward(hidden_states, *given, **options)
        attended, _ = attention(self.input_layernorm(hidden_states), only_rows=rows[0], **options)
        hidden = hidden_states.index_select(1, rows[0]) + attended
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


def decodes_directly(backbone: Any, embeddings: Tensor) -> bool:
    is_ours = type(getattr(backbone, "norm", None)) is _Norm
    is_decoding = _is_cpu_fp32(embeddings) and torch.is_inference_mode_enabled()
    return is_ours and is_decoding and not has_hooks(backbone)


def has_hooks(backbone: nn.Module) -> bool:
    """They would be passed by. Dropout's do nothing in decoding."""
    modules = [backbone]
    for one in modules:  # Several times faster than `modules()`, and this runs in every step.
        modules += [part for part in one._modules.values() if part is not None]
        for hook in (*one._forward_pre_hooks.values(), *one._forward_hooks.values()):
            if not isinstance(getattr(hook, "__self__", None), Site):
                return True
    return False


def decode_directly(
    llama: Any,
    embeddings: Tensor,
    positions: Tensor,
    attend: Any,
    wanted_rows: Tensor | None = None,
) -> Tensor:
    """The whole backbone, in place and past its modules, whose calls take a small model's time."""
    count, size = len(embeddings), llama.config.head_dim
    cos, sin = (table.transpose(0, 1) for table in llama.rotary_emb(embeddings, positions[None]))
    half = size // 2
    turns = torch.complex(cos[..., :half], sin := sin[..., :half])
    rows, last = padded_rows(embeddings).clone(), llama.layers[-1]
    for layer in llama.layers:
        own, mlp = layer.self_attn, layer.mlp
        heads = _projected(own, _QKV, layer.input_layernorm, rows)[:count].view(count, 3, -1, size)
        query, key, value = heads.unbind(1)
        if "joined" in vars(own):
            torch.view_as_complex(heads[:, :2].view(count, -1, half, 2)).mul_(turns)
        else:
            query, key = _rotated(query, cos, sin, 1), _rotated(key, cos, sin, 1)
        if layer is last and wanted_rows is not None:
            if _are_last_rows(wanted_rows, attend):
                attended = attend.of_last_rows(own, query[wanted_rows], key, value, own.scaling)
            else:
                attended = attend(own, query, key, value, own.scaling)[wanted_rows]
            rows, count = rows[wanted_rows], len(wanted_rows)
        else:
            attended = attend(own, query, key, value, own.scaling)
        rows[:count].add_(_times(own.o_proj, attended.flatten(1)))
        gate, up = _projected(mlp, _GATED, layer.post_attention_layernorm, rows).chunk(2, dim=1)
        rows += _times(mlp.down_proj, nn.functional.silu(gate).mul_(up))
    return _normed(llama.norm, rows[:count])


def _are_last_rows(rows: Tensor, attend: Any) -> bool:
    """Of prompts that are being read into a cache."""
    return hasattr(attend, "of_last_rows") and (rows + 1).tolist() == [*accumulate(attend.lengths)]


def _normed(norm: Any, rows: Tensor) -> Tensor:
    return (rows * _inverse_rms(rows, norm.variance_epsilon)).mul_(norm.weight)


def _times(layer: nn.Module, rows: Tensor) -> Tensor:
    return layer.decode(rows) if type(layer) is CpuLinear else layer.forward(rows)


def _projected(holder: Any, names: tuple[str, ...], norm: Any, rows: Tensor) -> Tensor:
    """The outputs of these layers, side by side."""
    if (joined := vars(holder).get("joined")) is not None:
        return _times(joined, rows * _inverse_rms(rows, norm.variance_epsilon))
    normed = _normed(norm, rows)
    return torch.cat([_times(getattr(holder, name), normed) for name in names], dim=1)


@torch.no_grad()
def join_projections(model: nn.Module) -> None:
    """Small layers with one input become one call, for a model whose weights no longer change."""
    for layer in (one for one in model.modules() if type(one) is _Layer):
        _join(layer.self_attn, _QKV, layer.input_layernorm)
        _join(layer.mlp, _GATED, layer.post_attention_layernorm)


def _join(holder: Any, names: tuple[str, ...], norm: Any) -> None:
    parts: Any = [getattr(holder, name) for name in names]
    is_plain = all(type(one) in (nn.Linear, CpuLinear) for one in parts)
    if not is_plain or parts[0].weight.numel() >= FEWEST_PACKED:
        return
    weights = [one.weight * norm.weight for one in parts]
    for number in (0, 1) if names is _QKV else ():
        # Two features that rotate together become one complex number. Scores stay as they are.
        halves = weights[number].unflatten(0, (-1, 2, holder.head_dim // 2))
        weights[number] = halves.transpose(1, 2).flatten(0, 2)
    weight = torch.cat(weights)
    joined = type(parts[0])(*weight.T.shape, bias=False, device="meta")
    joined.weight = nn.Parameter(weight, requires_grad=False)
    if isinstance(joined, CpuLinear):
        joined.packed = packed(weight)
    vars(holder)["joined"] = joined  # As a submodule, it would be among the weights.


def use_cpu_llama(backbone: nn.Module) -> None:
    """For a Llama without biases or shared keys, given one packed row and an `Attend`."""
    leaner: dict[type, type] = {LlamaRMSNorm: _Norm, LlamaAttention: _Attention}
    leaner[LlamaDecoderLayer] = _Layer
    for module in backbone.modules():
        module.__class__ = leaner.get(type(module), type(module))
