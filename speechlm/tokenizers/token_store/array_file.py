"""Writing a .npy file a piece at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib.format import dtype_to_descr, write_array_header_1_0
from numpy.typing import DTypeLike


@contextmanager
def array_file(path: Path, dtype: DTypeLike) -> Iterator[Callable[[np.ndarray], object]]:
    """Yield a function that appends to a one-dimensional array."""
    dtype = np.dtype(dtype)
    header = {"descr": dtype_to_descr(dtype), "fortran_order": False}
    with path.open("wb") as file:
        write_array_header_1_0(file, header | {"shape": (0,)})
        start = file.tell()
        yield lambda values: file.write(np.ascontiguousarray(values, dtype).data)
        length = (file.tell() - start) // dtype.itemsize
        # NumPy pads the header so that the length can grow in place.
        file.seek(0)
        write_array_header_1_0(file, header | {"shape": (length,)})
