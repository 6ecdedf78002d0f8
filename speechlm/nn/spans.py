"""Running a span of a backbone's layers through the backbone's own code."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from speechlm.config.schema import BadSetting
from speechlm.data.packing import Packed
from speechlm.nn.network import Network, State
from speechlm.nn.probe import are_alike


class _Done(Exception):
    """Carries the hidden state out of the backbone."""


class SpanRunner:
    """All layers keep their places, since a backbone picks masks and positions by their number.

    A span can run once those before it have, which shows what their layers return.
    """

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._layers = layers
        self._extras: dict[int, int | None] = {}
        """By layer, the values that it returns after the hidden state; None if that is bare."""

    def run(self, span: range, state: State, backbone: Callable[[], Tensor]) -> Tensor:
        """What the span's last layer gives, or the backbone if that is the last of all."""
        with ExitStack() as stack:
            for number, layer in enumerate(self._layers[: span.start]):
                extras = self._extras[number]
                output = state[0] if extras is None else (state[0], *[None] * extras)
                stack.enter_context(patch.object(layer, "forward", partial(_give, output)))
            for number in span if span.stop < len(self._layers) else ():
                note = partial(self._note, number, number == span[-1])
                stack.enter_context(self._layers[number].register_forward_hook(note))
            try:
                return backbone()
            except _Done as done:
                return done.args[0]

    def _note(self, number: int, is_last: bool, layer: nn.Module, given: Any, output: Any) -> None:
        is_bare = isinstance(output, Tensor)
        self._extras[number] = None if is_bare else len(output) - 1
        if is_last:
            raise _Done(output if is_bare else output[0])


def _give(output: Any, *_: Any, **__: Any) -> Any:
    return output


@torch.no_grad()
def check_cut(model: Network, spans: Sequence[range], example: Packed) -> None:
    """Only the hidden state crosses a cut, and some layers need more of those before them."""
    whole: Any = model.run_layers(example, range(spans[-1].stop), ())
    output: Any = ()
    try:
        for span in spans:
            output = model.run_layers(example, span, output)
        if all(are_alike(output[name], whole[name]) for name in whole):
            return
    except Exception:  # A layer misses what it needs in many ways.
        pass
    raise BadSetting(
        ("train", "pipeline_stages"),
        f"is {len(spans)}, but the layers of a {model.backbone.config.model_type} model share more "
        "than the hidden state across such a cut. Set it to 1, and save memory with "
        "train.zero_stage.",
    )
