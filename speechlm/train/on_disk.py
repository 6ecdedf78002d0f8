"""Building a model of any size: its parameters lie in files, and are mapped into memory.

They stay ordinary tensors, so a network's own code fills them as it would in memory.
"""

import ctypes
import errno
import itertools
import mmap
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from speechlm.errors import UserError
from speechlm.storage import remove
from speechlm.train.tensor_file import write_values

_LIBC = ctypes.CDLL(None)
_NUMBERS = itertools.count()


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """It has a fixed name, so that the next run clears what a killed one left."""
    remove(path)
    path.mkdir(parents=True)
    try:
        yield path
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"cannot write the model's weights to {path}: {error}. Make room, then run the same "
            "command again."
        ) from None
    finally:
        shutil.rmtree(path, ignore_errors=True)  # NFS keeps a file that is still mapped.


@contextmanager
def parameters_in(folder: Path) -> Iterator[None]:
    """Each new parameter moves to a file, and is in memory only while an operation uses it."""

    def move(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if parameter.is_cpu:
            move_to_file(parameter, folder)

    with ExitStack() as stack:
        stack.enter_context(register_module_parameter_registration_hook(move))
        # transformers' threads would read all tensors ahead.
        stack.enter_context(patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
        stack.enter_context(Evicting())
        yield


def move_to_file(tensor: Tensor, folder: Path) -> Path:
    """Unless it is in one. Returns that file."""
    storage = tensor.untyped_storage()
    if storage.filename and tensor.is_contiguous() and tensor.nbytes == storage.nbytes():
        return Path(storage.filename)
    path = folder / str(next(_NUMBERS))
    # Not through the mapping, where a full disk would be a crash.
    with path.open("wb") as file:
        write_values(file, tensor)
    map_file(tensor, path)
    return path


def map_file(tensor: Tensor, path: Path) -> None:
    """The file's values take the place of the tensor's."""
    values = torch.from_file(str(path), shared=True, size=tensor.numel(), dtype=tensor.dtype)
    tensor.data = values.view(tensor.shape)


def evict(tensor: Tensor) -> None:
    """If it lies in a file, this process gives up its pages until they are next used."""
    with suppress(NotImplementedError):  # Under vmap, for one, a tensor has no storage.
        if (storage := tensor.untyped_storage()).filename:
            start, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
            _LIBC.madvise(start, size, mmap.MADV_DONTNEED)


class Evicting(TorchFunctionMode):
    """Evicts the arguments after each operation."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for given in tree_leaves((args, kwargs)):
            if isinstance(given, Tensor):
                evict(given)
        return result
