"""Copying from the host to a device."""

import numpy as np
import torch
from torch import Tensor


def on_device(
    values: Tensor | np.ndarray, device: torch.device | None, dtype: torch.dtype | None = None
) -> Tensor:
    """Without waiting for the device, which a copy from memory that is not pinned may do."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if tensor.is_cpu and device is not None and device.type != "cpu":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True).to(dtype or tensor.dtype)
