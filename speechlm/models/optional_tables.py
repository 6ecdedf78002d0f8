"""What stage 5 offers a family for the tables that a set may or may not have."""

from collections.abc import Callable
from typing import Protocol

from speechlm.nn.network import Network
from speechlm.sequence.builder import Segment

# From a model and a batch of examples to a value for each.
Predict = Callable[[Network, list[list[Segment]]], list[str]]


class OptionalTables(Protocol):
    """Of one set. Both methods give values by utterance."""

    def read(self, name: str) -> dict[str, str] | None:
        """None if the set lacks the table, or the experiment began without it."""

    def predict(self, name: str, predict: Predict, positions: int) -> dict[str, str]:
        """The table as the starting model fills it in. An example takes so many `positions`."""
