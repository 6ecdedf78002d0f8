"""The precision in which a model decodes."""

import torch
from torch import nn

from speechlm.allocator import encourage_reuse
from speechlm.errors import UserError
from speechlm.nn.cpu.int8 import use_int8
from speechlm.nn.cpu.linear import pack_weights
from speechlm.nn.cpu.llama import join_projections
from speechlm.nn.fused_llama import fuse_llamas


def has_bf16_units(device: torch.device) -> bool:
    """Not a CPU, nor a GPU that only emulates them, slowly."""
    try:
        return torch.get_device_module(device).is_bf16_supported(including_emulation=False)
    except (AttributeError, TypeError):  # This kind of device does not tell.
        return False


def set_precision(model: nn.Module, precision: str, device: torch.device) -> str:
    """Also moves the model to the device. Returns the precision, with `auto` settled."""
    if precision == "auto":
        precision = "bf16" if has_bf16_units(device) else "fp32"
    if precision == "int8":
        if device.type != "cpu":
            raise UserError(f"int8 is for a CPU, and this runs on {device}. Choose bf16 or auto.")
        use_int8(model)
    elif precision == "bf16":
        # Not the buffers: rotary positions need their frequencies in fp32.
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.bfloat16()
    model.to(device)
    if device.type != "cpu":
        fuse_llamas(model)
    elif precision != "bf16":
        pack_weights(model)
        join_projections(model)
        encourage_reuse()
    return precision
