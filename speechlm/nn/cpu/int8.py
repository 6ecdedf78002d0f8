"""Linear layers that multiply in int8, for decoding.

Each output's weights have a scale, and so has each row of the input, so that no row's result
depends on the rest of the batch.
"""

from typing import Any

import torch
from torch import Tensor, nn

from speechlm.errors import UserError
from speechlm.nn.cpu.linear import CpuLinear, padded_rows

# Below this many weights, quantizing the input costs more than int8 saves.
FEWEST_WEIGHTS = 1 << 16
ZERO = 128


class _Int8Linear(nn.Linear):
    """It keeps its fp32 weights, since some models read them, and an embedding may share them."""

    def quantize(self) -> None:
        # Without VNNI, oneDNN adds pairs of products in 16 bits, which 8-bit weights overflow.
        levels = 127 if torch.cpu._is_vnni_supported() else 63
        self._scales = _peaks(weight := self.weight.detach())[:, 0] / levels
        integers = (weight / self._scales[:, None]).round_().to(torch.int8)
        self._packed = torch.ops.onednn.qlinear_prepack(integers, None)
        self._zeros = torch.zeros(len(weight), dtype=torch.long)

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        if not len(rows):
            return super().forward(input)
        scales = _peaks(rows).div_(127)
        integers = (rows / scales).round_().to(torch.int8).view(torch.uint8).bitwise_xor_(ZERO)
        weights = self._packed, self._scales, self._zeros
        output = torch.ops.onednn.qlinear_pointwise(
            padded_rows(integers), 1.0, ZERO, *weights, None, 1.0, 0, torch.float32, "none", [], ""
        )[: len(rows)]
        if self.bias is None:
            output.mul_(scales)
        else:
            torch.addcmul(self.bias.detach(), output, scales, out=output)
        return output.unflatten(0, input.shape[:-1])


def _peaks(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-12)


def use_int8(model: nn.Module) -> None:
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        raise UserError("int8 needs an x86 processor with AVX2. Set the precision to fp32.")
    for module in model.modules():
        # Another subclass computes something else.
        layer: Any = module
        if type(layer) in (nn.Linear, CpuLinear) and layer.weight.numel() >= FEWEST_WEIGHTS:
            layer.__class__ = _Int8Linear
            layer.quantize()
