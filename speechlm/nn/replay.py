"""A decoding step as a CUDA graph: launching its many small kernels takes longer than they run."""

import logging
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from speechlm.uploading import on_device, staged

logger = logging.getLogger(__name__)


class CudaGraphs:
    """They share one pool of memory, since only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], object]] | None:
        """The work's output, with a function that redoes it in the same memory."""
        with torch.cuda.device(self._device):
            work()  # Libraries set themselves up on first use, which cannot be recorded.
            if _waits_for_device(work):
                return None
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            # The server's other threads may be using the device meanwhile.
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                return work(), graph.replay


def _waits_for_device(work: Callable[[], Tensor]) -> bool:
    """As a mixture of experts may. Asked beforehand: a failed recording spoils the stream."""
    mode, waiting = torch.cuda.get_sync_debug_mode(), set()

    def note(message: Warning | str, *_: Any, **__: Any) -> None:
        if "called a synchronizing" in str(message):
            waiting.add(threading.get_ident())

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return threading.get_ident() in waiting  # The mode is the whole process's.


class Replayed:
    """Calls one step, which must be free to run twice, with a recording for each set of shapes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.replays = device.type == "cuda"
        self.forget()

    def forget(self) -> None:
        """For when a tensor that the step uses has been replaced."""
        self._record = CudaGraphs(self._device) if self.replays else None
        self._recordings: dict[tuple, Any] = {}

    def __call__(self, step: Callable[..., Tensor], *given: Tensor | np.ndarray) -> Tensor:
        """The next call may overwrite the result. Keeping `step` would keep its owner's caches."""
        if self._record is None:
            return step(*(on_device(one, self._device) for one in given))
        if (shapes := tuple(one.shape for one in given)) not in self._recordings:
            inputs = [on_device(one, self._device).clone() for one in given]
            if (recording := self._record(lambda: step(*inputs))) is None:
                logger.info("this model reads values back in each step, so none is a CUDA graph")
                self.replays, self._record = False, None
                return step(*inputs)
            self._recordings[shapes] = inputs, *recording
        inputs, output, replay = self._recordings[shapes]
        for target, values in zip(inputs, given, strict=True):
            target.copy_(staged(values, self._device), non_blocking=True)
        replay()
        return output
