"""Where this process was told to compute. `tokenizers.pretrained.compute_device` obeys it.

It is kept apart from torch, which a stage imports only if it needs to.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

from speechlm.errors import UserError

Place = int | str
"""A device's name, or a job's number: jobs take the accelerators in turn, if there are any."""

_places: list[Place] = [0]

# The host's allocators, a GPU's driver and its matrix library tell it only in words.
_NO_MEMORY = "can't allocate memory", "bad_alloc", "out of memory", "ALLOC_FAILED"


@contextmanager
def computing_on(place: Place) -> Iterator[None]:
    """Networks that are loaded inside this context go there."""
    _places.append(place)
    try:
        yield
    finally:
        _places.pop()


def current_place() -> Place:
    return _places[-1]


def sees_accelerator() -> bool:
    if metadata.version("torch").endswith("+cpu"):  # That spares importing it.
        return False
    import torch

    return torch.accelerator.is_available()


def is_out_of_memory(error: Exception) -> bool:
    import torch

    by_words = isinstance(error, RuntimeError) and any(one in str(error) for one in _NO_MEMORY)
    return by_words or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def if_out_of_memory(message: str) -> Iterator[None]:
    """Turns that into a `UserError`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        error.__traceback__ = None  # It would keep what did not fit, such as a long recording.
        raise UserError(message) from None
