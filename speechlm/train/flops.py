"""Model FLOPs utilisation (MFU): how much of the devices' peak goes into the model's layers."""

from speechlm.nn.network import Network
from speechlm.train.deepspeed.accelerator import device_model

# In dense bf16 or fp16, from NVIDIA's data sheets.
PEAK_FLOPS = {
    "NVIDIA A100-PCIE-40GB": 312e12,
    "NVIDIA A100-SXM4-40GB": 312e12,
    "NVIDIA A100 80GB PCIe": 312e12,
    "NVIDIA A100-SXM4-80GB": 312e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H100 NVL": 835e12,
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA H200 NVL": 835e12,
    "NVIDIA H200": 989e12,
    "NVIDIA L40S": 362e12,
}


def peak_tokens_per_second(model: Network, precision: str, ranks: int) -> float | None:
    """The speed at an MFU of 1. None if the peak, or the work for one token, is not known."""
    peak = PEAK_FLOPS.get(device_model())
    config = model.backbone.config
    has_experts = getattr(config.get_text_config(), "num_experts_per_tok", None)
    # With experts, or an encoder and a decoder, a token passes only some of the parameters.
    if peak is None or precision == "fp32" or has_experts or config.is_encoder_decoder:
        return None
    parameters = (parameter for layer in model.layers() for parameter in layer.parameters())
    return ranks * peak / sum((6 if one.requires_grad else 4) * one.numel() for one in parameters)
