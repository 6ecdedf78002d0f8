"""Linear layers through oneDNN on AMD's processors that have AVX-512.

torch sends fp32 products to MKL, which leaves those units unused. On Intel's processors, and on
AMD's with AVX2 alone, MKL is the faster.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# oneDNN compiles a kernel for each new shape, so rows come in multiples of these.
ROW_MULTIPLE = 32
SMALL_MULTIPLE = 8
# Those of whole Whisper windows come in few counts as they are.
WHISPER_ROWS = 1500
# Below this, its cost for each call outweighs the gain.
FEWEST_ROWS = 128
# In decoding it wins from this many products on, and for any rows with this many weights.
MANY_PRODUCTS, MANY_WEIGHTS = 1 << 21, 1 << 19
# With fewer, it wins only if they are packed. That is a second copy, so only small models get it.
FEWEST_PACKED, MOST_PACKED_BYTES = 1 << 17, 512 << 20

_CPU_INFO = Path("/proc/cpuinfo")
ONEDNN_IS_FASTER = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and _CPU_INFO.exists()
    and "AuthenticAMD" in _CPU_INFO.read_text()
)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    """left @ right.T + bias"""
    activation, algorithm = ("gelu", "none") if gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, activation, [], algorithm)


def packed(right: Tensor) -> Tensor:
    """For many calls of `product`."""
    return torch.ops.mkldnn._reorder_linear_weight(right, FEWEST_ROWS)


def padded_rows(rows: Tensor) -> Tensor:
    count = rows.shape[0]
    spare = -count % (SMALL_MULTIPLE if count < FEWEST_ROWS else ROW_MULTIPLE)
    if count < ROW_MULTIPLE or count % WHISPER_ROWS == 0 or not spare:
        return rows
    return nn.functional.pad(rows, (0, 0, 0, spare))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows, weight)
        return product(rows, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = context.saved_tensors
        gradient = gradient.contiguous()
        of_rows = product(gradient, weight.T) if context.needs_input_grad[0] else None
        if not context.needs_input_grad[1]:
            return of_rows, None
        # The left side is copied to be contiguous, so the narrower one goes there.
        if gradient.shape[1] <= rows.shape[1]:
            return of_rows, product(gradient.T, rows.T)
        return of_rows, product(rows.T, gradient.T).T.contiguous()


class CpuLinear(nn.Linear):
    packed: Tensor | None = None
    """The weight in the order in which oneDNN reads it, which it otherwise makes in each call."""

    @property
    def decoding_weight(self) -> Tensor:
        return self.weight if self.packed is None else self.packed

    def decode(self, rows: Tensor) -> Tensor:
        count, size = rows.shape[0], self.in_features * self.out_features
        is_large = size >= (MANY_WEIGHTS if self.packed is None else FEWEST_PACKED)
        if count * size < (1 if is_large else MANY_PRODUCTS):
            return nn.functional.linear(rows, self.weight, self.bias)
        output = product(padded_rows(rows), self.decoding_weight, self.bias)
        return output if output.shape[0] == count else output[:count]

    def forward(self, input: Tensor) -> Tensor:
        # The compiler would make a graph for each branch on the count.
        is_eager_fp32 = input.dtype == torch.float32 and not torch.compiler.is_compiling()
        if not is_eager_fp32 or not input.is_cpu:
            return super().forward(input)
        if torch.is_inference_mode_enabled():
            return self.decode(input.reshape(-1, self.in_features)).view(
                *input.shape[:-1], self.out_features
            )
        if (count := input.shape[:-1].numel()) < FEWEST_ROWS:
            return super().forward(input)
        rows = padded_rows(input.reshape(count, -1))
        output = _Product.apply(rows, self.weight)
        output = (output if len(rows) == count else output[:count]).unflatten(0, input.shape[:-1])
        return output if self.bias is None else output + self.bias


def use_cpu_linear(model: nn.Module) -> None:
    for module in model.modules():
        if ONEDNN_IS_FASTER and type(module) is nn.Linear:
            module.__class__ = CpuLinear


def pack_weights(model: nn.Module) -> None:
    """For a model whose weights no longer change."""
    layers = [one for one in model.modules() if type(one) is CpuLinear]
    layers = [one for one in layers if one.weight.numel() >= FEWEST_PACKED]
    if sum(one.weight.nbytes for one in layers) <= MOST_PACKED_BYTES:
        for layer in layers:
            layer.packed = packed(layer.weight.detach())
