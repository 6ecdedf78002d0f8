"""What the trainer asks of the data and of the model.

A step takes one batch from each rank that still has one. Its gradient is that of the sum of their
losses, divided by the sum of their weights.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor


class IterFactory(Protocol):
    """Any of ESPnet's `AbsIterFactory` is one.

    One that has `steps_per_epoch`, and leaves out n steps in `build_iter(epoch, start_step=n)`,
    can seek: it is never read to count or to skip, and it resumes on any number of ranks. For
    that, each step must hold the same examples however many ranks share them.
    """

    def build_iter(self, epoch: int) -> Iterable[tuple[Sequence[str], Any]]:
        """This rank's `(ids, batch)` pairs, the same ones at every call. Epochs count from 1.

        `ids` name the examples, and `batch` is what the model takes. Ranks may differ in their
        numbers of batches.
        """


class Model(Protocol):
    """A torch module."""

    def __call__(self, batch: Any) -> tuple[Tensor, Tensor | float]:
        """The loss, summed over the batch, and its weight, such as the number of target tokens."""


class Loss(NamedTuple):
    total: Tensor
    weight: Tensor
    statistics: Tensor
    """Flat, in fp32 and on the device. They are fetched later, for `Criterion.tallier`."""


class Pass(NamedTuple):
    """One call of the model."""

    inputs: Any
    score: Callable[[Any], Loss]
    """From the model's output."""
    weight: Tensor | None = None
    """The loss's, ahead of time. Only a batch of one pass can do without."""


class Tally(NamedTuple):
    """Of one rank's batch."""

    sums: Tensor
    """They add up over ranks and steps."""
    size: int
    """In the criterion's `unit`."""
    suspects: Sequence[str]
    """The examples whose loss was not finite."""


class Criterion(Protocol):
    """Stands between batches and a model. The default one hands each batch whole to a `Model`.

    Stage 5's runs micro-batches, computes the loss from logits, and keeps statistics by task.
    """

    unit: str
    """What the speed is counted in."""
    peak_speed: float | None
    """At which the devices would do all that they can, if that is known."""

    def fitted(self, batch: Any) -> Any:
        """In pieces that are as small as `shrink` has asked for."""

    def shrink(self, batch: Any) -> int:
        """This batch did not fit in memory. Returns the new size, or raises a `UserError`."""

    def passes(self, batch: Any) -> list[Pass]:
        """Equally many on every rank, until it shrinks."""

    def tallier(self, ids: Sequence[str], batch: Any) -> Callable[[Tensor], Tally]:
        """It takes the statistics of all passes, end to end. It must not keep the batch alive."""

    def no_sums(self) -> Tensor:
        """Zeros in float64, of the shape of `Tally.sums`, which has rows and columns."""

    def summarise(self, sums: Tensor) -> dict[str, float]:
        """The figures for the log, with `loss` among them."""
