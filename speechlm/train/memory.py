"""Keeping a step's memory for the next step, on a CPU."""

import ctypes
import platform

from deepspeed.accelerator import get_accelerator

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """glibc otherwise returns every large tensor to the kernel, and faults it in again."""
    if platform.libc_ver()[0] == "glibc" and get_accelerator().device_name() == "cpu":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
