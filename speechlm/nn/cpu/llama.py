"""Llama's norm and rotary positions in few passes over memory, which bounds them on a CPU.

The results are those of transformers' own layers, which still run on other devices, in other
precisions and under the compiler.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer, LlamaRMSNorm


def _is_cpu_fp32(hidden: Tensor) -> bool:
    return hidden.is_cpu and hidden.dtype == torch.float32 and not torch.compiler.is_compiling()


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        scale = length.square_().div_(rows.shape[-1]).add_(epsilon).rsqrt_()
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


def use_cpu_llama(backbone: nn.Module) -> None:
    """For a Llama that is given one packed row and an `Attend`."""
    leaner: dict[type, type] = {LlamaRMSNorm: _Norm, LlamaAttention: _Attention}
    leaner[LlamaDecoderLayer] = _Layer
    for module in backbone.modules():
        module.__class__ = leaner.get(type(module), type(module))
