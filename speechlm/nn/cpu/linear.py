"""Linear layers through oneDNN on AMD's processors that have AVX-512.

torch sends fp32 products to MKL, which leaves those units unused. On Intel's processors, and on
AMD's with AVX2 alone, MKL is the faster.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# oneDNN compiles a kernel for each new shape, so rows come in multiples of this.
ROW_MULTIPLE = 32
# Below this, its cost for each call outweighs the gain.
FEWEST_ROWS = 128

_CPU_INFO = Path("/proc/cpuinfo")
_IS_FASTER = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and _CPU_INFO.exists()
    and "AuthenticAMD" in _CPU_INFO.read_text()
)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T"""
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows, weight)
        return _product(rows, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = context.saved_tensors
        gradient = gradient.contiguous()
        of_rows = _product(gradient, weight.T) if context.needs_input_grad[0] else None
        if not context.needs_input_grad[1]:
            return of_rows, None
        # The left side is copied to be contiguous, so the narrower one goes there.
        if gradient.shape[1] <= rows.shape[1]:
            return of_rows, _product(gradient.T, rows.T)
        return of_rows, _product(rows.T, gradient.T).T.contiguous()


class _CpuLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        count = input.shape[:-1].numel()
        # The compiler would make a graph for each branch on the count.
        is_eager_fp32 = input.dtype == torch.float32 and not torch.compiler.is_compiling()
        if not is_eager_fp32 or not input.is_cpu or count < FEWEST_ROWS:
            return super().forward(input)
        rows = input.reshape(count, -1)
        if spare := -count % ROW_MULTIPLE:
            output = _Product.apply(nn.functional.pad(rows, (0, 0, 0, spare)), self.weight)[:count]
        else:
            output = _Product.apply(rows, self.weight)
        output = output.unflatten(0, input.shape[:-1])
        return output if self.bias is None else output + self.bias


def use_cpu_linear(model: nn.Module) -> None:
    for module in model.modules():
        if _IS_FASTER and type(module) is nn.Linear:
            module.__class__ = _CpuLinear
