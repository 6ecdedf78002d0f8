"""`torch.compile` for code that is given any number of rows."""

from collections.abc import Callable
from typing import Any

import torch

# Each use has a graph of its own: training or not, an encoder's layer or a decoder's. Past torch's
# limit of 8, the code would run uncompiled, and FlexAttention over a dense mask.
MOST_GRAPHS = 64


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Nothing is compiled before the first call."""
    from torch.fx.experimental import _config as shapes

    fast = torch.compile(function, dynamic=True)

    def run(*given: Any, **options: Any) -> Any:
        with (
            torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS, specialize_float=True),
            # Otherwise sizes that happen to be equal in the first call would have to stay so.
            shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return fast(*given, **options)

    return run
