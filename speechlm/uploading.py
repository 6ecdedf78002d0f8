"""Copying between the host and a device, without holding up either."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def on_device(
    values: Tensor | np.ndarray, device: torch.device | None, dtype: torch.dtype | None = None
) -> Tensor:
    """Without waiting for the device."""
    tensor = staged(values, device).to(device, non_blocking=True)
    return tensor if dtype is None else tensor.to(dtype)


def staged(values: Tensor | np.ndarray, device: torch.device | None) -> Tensor:
    """Ready to be copied there: a copy from memory that is not pinned may wait for the device."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    must_pin = tensor.is_cpu and device is not None and device.type != "cpu"
    return tensor.pin_memory() if must_pin else tensor


def taken(rows: Any, numbers: np.ndarray) -> Any:
    """Those rows of an array or a tensor. It may be `rows` itself, if that is all of them."""
    if isinstance(rows, np.ndarray):
        return rows[numbers]
    if len(numbers) == len(rows) and (numbers == np.arange(len(rows))).all():
        return rows
    return rows.index_select(0, on_device(numbers, rows.device))


def fetching(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. The function waits for that, and not for what is queued later."""
    if tensor.is_cpu:
        return tensor.cpu
    copy = tensor.to("cpu", non_blocking=True)
    arrival = torch.accelerator.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        arrival.synchronize()
        return copy

    return wait
