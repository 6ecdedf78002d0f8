"""Counts, on a CPU, the calls that would make the host wait for an accelerator.

Memory stands for the device's if it is a parameter's, or was computed from such memory.
"""

import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from deepspeed.accelerator import get_accelerator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Their result, or its shape, depends on the values.
READING = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2"}


def on_device(tensor):
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor.untyped_storage(), "on_device")


def tensors(nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


class Syncs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.places = []

    def note(self):
        frames = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
        caller = next(frame for frame in reversed(frames) if "/torch/" not in frame.filename)
        self.places.append(f"{Path(caller.filename).name}:{caller.name}")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if any(map(on_device, tensors((args, kwargs)))):
            if func.overloadpacket.__name__ in READING:
                self.note()
            for tensor in tensors(result):
                tensor.untyped_storage().on_device = True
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


@contextmanager
def counting():
    """Yields a list that grows by the caller of each."""
    with ExitStack() as stack:
        syncs = stack.enter_context(Syncs())
        for name in ("cpu", "tolist", "numpy"):
            method = syncs.fetching(getattr(torch.Tensor, name))
            stack.enter_context(mock.patch.object(torch.Tensor, name, method))
        waiting = mock.patch.object(type(get_accelerator()), "synchronize", lambda *_: syncs.note())
        stack.enter_context(waiting)
        yield syncs.places
