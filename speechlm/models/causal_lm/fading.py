"""Weakening a new Llama's layers. They, more than its encoder, hold what was learnt by heart."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

# With half, the model still recites. With none, CTC misses right words too.
KEPT_SHARE = 0.25


@contextmanager
def faded(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Each layer makes only `KEPT_SHARE` of its change to the hidden state."""
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(_fade, with_kwargs=True))
        yield


def _fade(layer: nn.Module, given: tuple[Tensor], options: dict[str, Any], after: Tensor) -> Tensor:
    before = given[0]
    if before.shape != after.shape:
        before = before.index_select(1, options["wanted_rows"][0])
    return before.lerp(after, KEPT_SHARE)
