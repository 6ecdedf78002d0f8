"""Compiled layers, which run as they are where compiling fails."""

import logging
import textwrap
from collections.abc import Callable
from typing import Any

from torch._dynamo.exc import TorchDynamoException

from speechlm.nn.compiling import compiled
from speechlm.nn.network import Network

logger = logging.getLogger(__name__)


def compile_model(model: Network) -> None:
    failures: list[str] = []
    for layer in model.layers():
        # Not `layer.compile()`: hooks and recomputation must stay outside the compiled code.
        layer.forward = _Forward(layer.forward, failures)
    model.score, model.is_compiled = _Forward(model.score, failures), True


class _Forward:
    """Compiling fails before the layer runs, so no other rank need know of it."""

    def __init__(self, eager: Callable[..., Any], failures: list[str]) -> None:
        self._eager, self._compiled = eager, compiled(eager)
        self._failures, self._has_compiled = failures, False

    def __call__(self, *given: Any, **options: Any) -> Any:
        # A layer that has run compiled stays so: its recomputation must save the same tensors.
        if self._has_compiled or not self._failures:
            try:
                output = self._compiled(*given, **options)
            except TorchDynamoException as error:
                self._give_up(textwrap.shorten(str(error).partition("\n\n")[0], 300))
            else:
                self._has_compiled = True
                return output
        return self._eager(*given, **options)

    def _give_up(self, reason: str) -> None:
        if not self._failures:
            logger.warning(f"training without compiling, which fails here: {reason}")
        self._failures.append(reason)
        self._has_compiled = False
