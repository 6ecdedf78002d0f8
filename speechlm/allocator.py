"""Tuning glibc's allocator, which returns large arrays to the kernel and faults them in again."""

import ctypes
import os
import platform

# From malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def keep_freed_memory() -> None:
    """For training on a CPU, where each step needs as much as the last."""
    _mallopt(_M_MMAP_MAX, 0)
    _mallopt(_M_TRIM_THRESHOLD, -1)


def keep_few_kernels() -> None:
    """oneDNN keeps a kernel for each shape, scattered over the heap, which splits its free blocks.

    Call it before the first kernel. Only the short steps of a small model gain from keeping many.
    """
    for cache in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":  # The second is torch's.
        os.environ.setdefault(cache, "64")


def return_freed_memory() -> None:
    """For ZeRO-3 on a CPU. The weights that it gathers and frees would leave a heap of holes."""
    _mallopt(_M_MMAP_THRESHOLD, 256 << 10)


def keep_some_freed_memory() -> None:
    """For a job that works clip by clip: enough for the next one, since many jobs run at once."""
    _mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    _mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def encourage_reuse() -> None:
    """For decoding on a CPU, maybe in a user's program, whose settings mallopt would replace."""
    import torch

    # glibc keeps freed memory up to twice the largest block that it has seen, if under 32 MB.
    torch.empty(31 << 20, dtype=torch.uint8)


def use_for_arrow() -> None:
    """Arrow's own allocator takes fresh memory for each Parquet page, where glibc's reuses it."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def _mallopt(parameter: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)
