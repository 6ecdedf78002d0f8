"""The precision in which a model computes."""

from typing import Any

import torch
from torch import nn

from speechlm.allocator import encourage_reuse
from speechlm.errors import UserError
from speechlm.nn.cpu.int8 import use_int8
from speechlm.nn.cpu.linear import pack_weights
from speechlm.nn.cpu.llama import join_projections
from speechlm.nn.fused_llama import fuse_llamas
from speechlm.nn.miniature import some_ids, working_miniature
from speechlm.nn.network import Network
from speechlm.tokenizers.pretrained import quiet


def has_bf16_units(device: torch.device) -> bool:
    """Not a CPU, nor a GPU that only emulates them, slowly."""
    try:
        return torch.get_device_module(device).is_bf16_supported(including_emulation=False)
    except (AttributeError, TypeError):  # This kind of device does not tell.
        return False


def settled_precision(model: Network, precision: str, has_bf16: bool) -> Any:
    """What `auto` comes to. Any other is checked."""
    if precision == "auto":
        return "bf16" if has_bf16 and not _needs_fp32(model) else "fp32"
    if precision in ("bf16", "fp16") and _needs_fp32(model):
        raise UserError(
            f"the precision is {precision}, but a {model.backbone.config.model_type} model mixes "
            "its weights with values in fp32, and runs only in that. Choose fp32 or auto."
        )
    return precision


def _needs_fp32(model: Network) -> bool:
    """By a trial on the host, so that every device gets the same answer."""
    if model.config.pretrained is None or model.backbone.config.is_encoder_decoder:
        return False
    with quiet(), torch.no_grad():
        if (backbone := working_miniature(model.backbone.config, model.config)) is None:
            return False
        _to_bf16(backbone)
        try:
            backbone(input_ids=some_ids(backbone)[None], use_cache=False)
        except RuntimeError as error:  # Not one that only the host's kernels would raise.
            return "dtype" in str(error) or "scalar type" in str(error)
    return False


def _to_bf16(model: nn.Module) -> None:
    """As DeepSpeed does. Not the buffers: rotary positions need their frequencies in fp32."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.bfloat16()


def set_precision(model: Network, precision: str, device: torch.device) -> str:
    """For decoding. Also moves the model to the device. Returns the precision, once settled."""
    precision = settled_precision(model, precision, has_bf16_units(device))
    if precision == "int8":
        if device.type != "cpu":
            raise UserError(f"int8 is for a CPU, and this runs on {device}. Choose bf16 or auto.")
        use_int8(model)
    elif precision == "bf16":
        _to_bf16(model)
    model.to(device)
    if device.type != "cpu":
        fuse_llamas(model)
    elif precision != "bf16":
        pack_weights(model)
        join_projections(model)
        encourage_reuse()
    return precision
