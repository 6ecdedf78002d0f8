"""Counts, on a CPU, the calls that would make the host wait for an accelerator.

Memory stands for the device's if it is a parameter's, was asked for with a `device`, or was
computed from such memory. Reading it waits, and so does a plain copy to it from the host. An
operator that mixes it with the host's would fail there, and is listed too.
"""

import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from deepspeed.accelerator import get_accelerator
from simulated_gpu import tensors
from torch.utils._python_dispatch import TorchDispatchMode

# Their result, or its shape, depends on the values.
READING = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2"}
# The last two have fp32 copies that were made before the counting began.
MAY_MIX = {"copy_", "_ctc_loss", "_fused_adamw_", "_foreach_copy_"}
# An accelerator runs varlen.py or block_sparse.py in place of their kernels.
FOR_CPUS_ALONE = ("attention.py", "grouped.py")


def on_device(tensor):
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor.untyped_storage(), "on_device")


def is_host_array(tensor):
    return tensor.ndim > 0 and not on_device(tensor)


def placed(tensor):
    tensor.untyped_storage().on_device = True
    return tensor


def caller():
    for frame, _ in traceback.walk_stack(None):
        if (name := frame.f_code.co_filename) != __file__ and "/torch/" not in name:
            return f"{Path(name).name}:{frame.f_code.co_name}"


class Accelerator(str):
    """DeepSpeed's name for the device. A plain "cpu" means the host."""


def is_device(value):
    return isinstance(value, Accelerator | torch.device)


class Syncs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.places = []

    def note(self):
        self.places.append(caller())

    def note_mixture(self, operator):
        # A backward pass only follows the forward one.
        if torch._C._current_graph_task_id() < 0 and not caller().startswith(FOR_CPUS_ALONE):
            self.places.append(f"{caller()} mixes devices in {operator}")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if any(map(on_device, tensors((args, kwargs)))):
            indices = tensors(args[1]) if name in ("index", "index_put_") else []
            if name in READING or any(i.dtype == torch.bool or not on_device(i) for i in indices):
                self.note()
            elif name not in MAY_MIX and any(map(is_host_array, tensors((args, kwargs)))):
                self.note_mixture(name)
            for tensor in tensors(result):
                placed(tensor)
        return result

    def fetching(self, real):
        """These methods run no operator on a CPU."""

        def method(tensor, *arguments, **options):
            if on_device(tensor):
                self.note()
                tensor = tensor.detach().clone()
                del tensor.untyped_storage().on_device
            return real(tensor, *arguments, **options)

        return method

    def moving(self, real):
        def to(tensor, *arguments, **options):
            result, asked = real(tensor, *arguments, **options), [*arguments, *options.values()]
            if "cpu" in asked and not any(map(is_device, asked)):
                return self.fetching(torch.clone)(result)
            if on_device(tensor) or not any(map(is_device, asked)):
                return result
            if tensor.numel() and not options.get("non_blocking"):
                self.note()
            return placed(result.clone())

        return to

    def making(self, real, copies):
        def make(*arguments, **options):
            result = real(*arguments, **options)
            if not is_device(options.get("device")) or on_device(result):
                return result
            if copies:
                self.note()
            return placed(result)

        return make


@contextmanager
def counting(model):
    """Yields a list that grows by the caller of each."""
    for tensor in [*model.buffers(), *(getattr(p, "ds_tensor", p) for p in model.parameters())]:
        placed(tensor)
    with ExitStack() as stack:
        syncs, accelerator = stack.enter_context(Syncs()), type(get_accelerator())

        def wrap(owner, name, wrapper, *more):
            stack.enter_context(
                mock.patch.object(owner, name, wrapper(getattr(owner, name), *more))
            )

        for name in ("cpu", "tolist", "numpy"):
            wrap(torch.Tensor, name, syncs.fetching)
        wrap(torch.Tensor, "to", syncs.moving)
        for name in ("tensor", "as_tensor", "zeros", "ones", "empty", "full", "arange"):
            wrap(torch, name, syncs.making, name.endswith("tensor"))
        for name in ("device_name", "current_device_name"):
            wrap(accelerator, name, lambda _: lambda *_: Accelerator("cpu"))
        wrap(accelerator, "synchronize", lambda _: lambda *_: syncs.note())
        yield syncs.places
