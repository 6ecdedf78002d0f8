"""A safetensors file that is read a tensor at a time, and written in shares by many processes.

The library reads and writes only with all tensors in one process's memory.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

# In the order in which the format stores them.
_DTYPES = {
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F32": torch.float32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_ALIGNMENT = 8


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        return cls(tensor.dtype, tuple(tensor.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Share(NamedTuple):
    """Consecutive elements of a flattened tensor, on the host."""

    whole: Spec
    start: int
    values: Tensor


class FilePlan:
    """Where each tensor lies in a file that is yet to be written."""

    def __init__(self, specs: Mapping[str, Spec], metadata: dict[str, str] | None = None) -> None:
        codes = {dtype: code for code, dtype in _DTYPES.items()}
        order = list(codes)
        entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
        self._offsets, end = {}, 0
        for name in sorted(specs, key=lambda name: (order.index(specs[name].dtype), name)):
            spec, self._offsets[name] = specs[name], end
            end += spec.size * spec.dtype.itemsize
            ends = self._offsets[name], end
            entries[name] = {"dtype": codes[spec.dtype], "shape": spec.shape, "data_offsets": ends}
        text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-len(text) % _ALIGNMENT)
        self._header = len(text).to_bytes(8, "little") + text
        self._size = len(self._header) + end

    def create(self, path: Path) -> None:
        with path.open("wb") as file:
            file.truncate(self._size)
            file.write(self._header)

    def write(self, path: Path, shares: Iterable[tuple[str, Share]]) -> None:
        """Into the created file. They are on the disk when it returns."""
        # For writing only: NFS writes a page that it has read back whole, over others' shares.
        with open(os.open(path, os.O_WRONLY), "wb") as file:
            for name, (whole, start, values) in shares:
                file.seek(len(self._header) + self._offsets[name] + start * whole.dtype.itemsize)
                write_values(file, values)
            file.flush()
            os.fsync(file.fileno())


class TensorFile(Mapping[str, Tensor]):
    """Nothing that is read stays in memory. Opening a damaged file raises `SafetensorError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with safe_open(path, "numpy"), path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            first = file.tell()
        entries.pop("__metadata__", None)
        self.specs = {n: Spec(_DTYPES[e["dtype"]], tuple(e["shape"])) for n, e in entries.items()}
        self._offsets = {name: first + entry["data_offsets"][0] for name, entry in entries.items()}

    def read(self, name: str, span: range) -> Tensor:
        """Those elements of the flattened tensor."""
        values = torch.empty(len(span), dtype=self.specs[name].dtype)
        with self.path.open("rb") as file:
            file.seek(self._offsets[name] + span.start * values.itemsize)
            if file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                raise OSError(f"{self.path} was cut short while it was being read")
        return values

    def __getitem__(self, name: str) -> Tensor:
        return self.read(name, range(self.specs[name].size)).view(self.specs[name].shape)

    def __contains__(self, name: object) -> bool:
        return name in self.specs

    def __iter__(self) -> Iterator[str]:
        return iter(self.specs)

    def __len__(self) -> int:
        return len(self.specs)


def write_values(file: BinaryIO, tensor: Tensor) -> None:
    if tensor.numel():
        file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
