"""A CUDA device that computes on the CPU, and refuses what a real one would.

A tensor is on it if its memory is marked so. It then says so when asked, so the code takes its
branches for a GPU. It may not meet a host's array in an operator, nor become NumPy's.
"""

import threading
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import accelerator
import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from speechlm.nn import block_sparse, fused_llama

DEVICE = torch.device("cuda", 0)
_ANSWERS = {"device": DEVICE, "is_cpu": False, "is_cuda": True}
# Their result, or its shape, depends on the values.
_READING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
_READING |= {"nonzero", "masked_select", "unique", "unique_consecutive", "bincount"}
# They compute nothing.
_UNCHECKED = {"__set__", "_parse_to", "_has_compatible_shallow_copy_type", "expand_as", "view_as"}


class Fault(BaseException):
    """Not an `Exception`, which a fallback or a second try would hide."""


def _mark(tensor):
    is_plain = tensor.layout == torch.strided
    return getattr(tensor.untyped_storage(), "place", None) if is_plain else None


def _marked(tensor, place):
    tensor.untyped_storage().place = place
    return tensor


def tensors(nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def _is_gpu(device):
    return device is not None and (isinstance(device, int) or torch.device(device).type == "cuda")


class Gpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()
        """`waits` for it, `uploads` to it, `graphs`, `replays`, and `most_operators` in one."""
        self.sync_debug_mode, self._recorder, self._arriving = 0, None, []

    def _transfer(self, what, waits=True, is_upload=False):
        if self._recorder is threading.current_thread():
            raise Fault(f"{what} cannot be recorded in a CUDA graph")
        self.counts.update(waits=waits, uploads=is_upload)
        if waits and self.sync_debug_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)

    def _upload(self, tensor, non_blocking):
        waits = not (non_blocking and _mark(tensor) == "pinned")
        self._transfer("a copy from the host", waits, is_upload=True)

    def __torch_function__(self, function, types, given=(), options=None):
        options, name = dict(options or {}), getattr(function, "__name__", "")
        inputs = tensors((given, options))
        placed = [one for one in inputs if _mark(one) == "gpu"]
        if name == "__get__":
            name, result = function.__self__.__name__, function(*given)
            if placed and name == "grad" and result is not None:
                _marked(result, "gpu")
            return _ANSWERS.get(name, result) if placed else result
        if name in ("to", "cuda", "cpu", "type_as"):
            return self._move(name, *given, **options)
        if name == "pin_memory":
            if placed:
                raise Fault("only the host's memory can be pinned")
            return _marked(given[0].clone(), "pinned")
        if name in _UNCHECKED:
            return function(*given, **options)
        is_placed = bool(placed)
        if (asked := options.get("device")) is not None:
            is_placed = _is_gpu(asked)
            options["device"] = "cpu" if is_placed else asked
        if name in ("tensor", "as_tensor", "new_tensor") and is_placed != bool(placed):
            self._transfer("a copy of values", is_upload=is_placed)
            return _marked(function(*given, **options).clone(), "gpu" if is_placed else None)
        if placed:
            self._check(name, given, options, [one for one in inputs if _mark(one) != "gpu"])
        result = function(*given, **options)
        if is_placed and name != "copy_":
            for tensor in tensors(result):
                _marked(tensor, "gpu")
        return result

    def _check(self, name, given, options, on_host):
        if name in ("numpy", "__array__"):
            raise Fault("a tensor on the GPU cannot be NumPy's")
        if name == "scaled_dot_product_attention":
            mask = given[3] if len(given) > 3 else options.get("attn_mask")
            if mask is not None and mask.storage_offset() * mask.element_size() % 16:
                raise Fault("attention would read its mask at a misaligned address")
        if name in _READING or (name == "where" and len(given) == 1):
            self._transfer(name)
        elif name == "repeat_interleave" and len(tensors((given, options))) > 1:
            self._transfer(name, waits="output_size" not in options)
        if name == "copy_" and on_host:
            if on_host[0] is given[0]:
                return self._transfer("a copy to the host")
            return self._upload(given[1], options.get("non_blocking"))
        if name in ("__getitem__", "__setitem__") and _mark(given[0]) == "gpu":
            for index in given[1] if isinstance(given[1], tuple) else [given[1]]:
                is_tensor = isinstance(index, torch.Tensor)
                if is_tensor and _mark(index) == "gpu":
                    if index.dtype == torch.bool or not index.ndim:
                        self._transfer("an index that must be read")
                    elif name == "__setitem__" and isinstance(given[2], int | float):
                        self._transfer("a number for indexed cells", is_upload=True)
                elif isinstance(index, list | range | np.ndarray) or (is_tensor and index.ndim):
                    self._transfer("an index from the host", is_upload=True)
            on_host = [one for one in on_host if name == "__setitem__" and one is given[2]]
            if on_host and not tensors(given[1]):  # Into a slice, that is a copy.
                return self._upload(on_host[0], False)
        if name != "ctc_loss" and any(one.ndim for one in on_host):  # Its lengths may be there.
            raise Fault(f"{name} is given tensors of both the host and the GPU")
        return None

    def _move(self, name, tensor, *given, **options):
        is_there, copy = _mark(tensor) == "gpu", options.pop("copy", False)
        if name in ("cuda", "cpu"):
            device, dtype, non_blocking = name, None, options.get("non_blocking")
        elif given and isinstance(other := given[0], torch.Tensor):
            device = DEVICE if _mark(other) == "gpu" else other.device
            dtype, non_blocking = other.dtype, options.get("non_blocking")
        else:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*given, **options)
        goes_there = is_there if device is None else _is_gpu(device)
        if goes_there and not is_there:
            self._upload(tensor, non_blocking)
        elif is_there and not goes_there:
            self._transfer("a copy to the host", waits=not non_blocking)
        real = None if goes_there else device
        result = tensor.to(real, dtype, copy=copy or goes_there != is_there)
        if is_there and not goes_there and non_blocking:
            self._arriving.append((result, result.clone()))
            result.zero_()
        return _marked(result, "gpu") if goes_there else result

    def record_event(self):
        """As a stream's. What is copied without blocking arrives only if the host waits for it."""
        arriving, self._arriving = self._arriving, []

        def synchronize():
            self._transfer("waiting for an event")
            for target, values in arriving:
                target.copy_(values)

        return SimpleNamespace(synchronize=synchronize)

    @contextmanager
    def recording(self, graph, *_, **__):
        """As `torch.cuda.graph`."""
        self._recorder = threading.current_thread()
        try:
            with graph:
                yield
            graph.forget_results()
        finally:
            self._recorder = None


class Graph(TorchDispatchMode):
    """It redoes the same operators in the same memory, and runs no Python.

    So a step that depends on anything but its tensors gives wrong answers.
    """

    counts = None

    def __init__(self):
        super().__init__()
        self._steps = []

    def __torch_dispatch__(self, operator, types, given=(), options=None):
        result = operator(*given, **options or {})
        read = {one.untyped_storage() for one in tensors((given, options))}
        is_view = all(one.untyped_storage() in read for one in tensors(result))
        if operator._schema.is_mutable or not is_view:
            self._steps.append((operator, given, options or {}, [] if is_view else tensors(result)))
        return result

    def forget_results(self):
        """Recording computes nothing."""
        self.counts.update(graphs=1)
        with torch._C.DisableTorchFunction():
            for result in tensors([step[-1] for step in self._steps]):
                result.fill_(torch.nan if result.is_floating_point() else 0)

    def replay(self):
        self.counts.update(replays=1)
        self.counts["most_operators"] = max(self.counts["most_operators"], len(self._steps))
        with torch._C.DisableTorchFunction():
            for operator, given, options, kept in self._steps:
                made = operator(*given, **options)
                for old, new in zip(kept, tensors(made), strict=bool(kept)):
                    old.copy_(new)


def _masked_attention(query, key, value, mask, scale):
    """What FlexAttention computes, which needs the compiler."""
    queries, keys = (torch.arange(len(one), device=one.device) for one in (query, key))
    visible = mask.mask_mod(None, None, queries[:, None], keys[None])
    rows = (one.transpose(0, 1) for one in (query, key, value))
    output = scaled_dot_product_attention(*rows, visible, scale=scale, enable_gqa=True)
    return output.transpose(0, 1)


@contextmanager
def simulated_gpu(has_bf16=True):
    """This process has one, in every thread that starts meanwhile. Yields its `counts`."""
    gpu, start = Gpu(), threading.Thread.start

    def start_with_gpu(thread):
        def run(own=thread.run):
            with gpu:
                own()

        thread.run = run
        start(thread)

    cuda = {
        "graph_pool_handle": object,
        "Stream": object,
        "CUDAGraph": type("CUDAGraph", (Graph,), {"counts": gpu.counts}),
        "graph": gpu.recording,
        "device": lambda _: nullcontext(),
        "is_bf16_supported": lambda **_: has_bf16,
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "sync_debug_mode", mode),
    }
    found = {"current_accelerator": lambda *_, **__: DEVICE, "device_count": lambda: 1}
    found |= {"current_stream": lambda _: gpu, "device_index": nullcontext}
    with ExitStack() as stack:
        stack.enter_context(accelerator.flash_attention())
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(mock.patch.multiple(torch.accelerator, **found))
        stack.enter_context(mock.patch.object(threading.Thread, "start", start_with_gpu))
        stack.enter_context(mock.patch.object(fused_llama, "TRIES_TRITON", False))
        flex = {"_RUNS": {}, "_compiled_attend": lambda: _masked_attention}
        stack.enter_context(mock.patch.multiple(block_sparse, **flex))
        with gpu:
            yield gpu.counts
