"""What the scheduler and a family know of each other."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from speechlm.config import SearchConfig
from speechlm.generate.hypothesis import Bounds, Hypothesis


class Head(NamedTuple):
    tokenizer: str
    end: int
    """The last class, which ends an output."""
    delays: tuple[int, ...] = (0,)


class Rescorer(Protocol):
    """A second model, whose share of each score is the search's `ctc_weight`."""

    def log_probs(self) -> np.ndarray:
        """(hypotheses, classes)."""

    def advance(self, parents: np.ndarray, tokens: np.ndarray) -> None: ...


@dataclass(eq=False, kw_only=True)
class Output:
    """One text, label or stretch of speech that is to be written."""

    prompts: Sequence[Any]
    """Whatever the family's predictor reads. Guidance adds a second, without the conditions."""
    size: int
    """The positions of the longest prompt, which tell the cost of reading it."""
    head: Head
    bounds: Bounds
    search: SearchConfig
    seed: Sequence[int]
    on_tokens: Callable[[np.ndarray, bool], None] | None = None
    """After each step: the (frames, streams) tokens that are certain, and whether they are all."""
    rescorer: Rescorer | None = None
    """A predictor may set it as it reads the prompts."""

    @property
    def sequences(self) -> int:
        """The most that it has at a time."""
        return self.search.beam_size * len(self.prompts)


# The way to one answer. It yields the outputs that it needs next, and is sent the hypotheses of
# each, best first.
Job = Generator[Sequence[Output], list[list[Hypothesis]], None]


# A search's log-probabilities: first for None, and then for the streams chosen, while any are left.
Predict = Callable[[Tensor | None], Tensor]

# A head's (sequences, streams) cells, as an array; or as a tensor, if a predictor `runs_ahead`.
Block = tuple[Head, Any]


class Predictor(ABC):
    """Next-token probabilities for a list of sequences that join, grow, fork and end."""

    prefill_size = 2048
    """Prompts of about this many positions are read between two steps."""

    @property
    def runs_ahead(self) -> bool:
        """Whether `advance` now takes cells on the device, so that the host need not read them."""
        return False

    def slots(self, outputs: Sequence[Output]) -> float:
        """What they take of `decode.batch_size`, if they run together."""
        return sum(output.search.beam_size for output in outputs)

    def fits(self, outputs: Sequence[Output]) -> bool:
        """Whether they may run together, apart from `decode.batch_size`."""
        return True

    @abstractmethod
    def add(
        self, new: Sequence[Output], running: Sequence[Output]
    ) -> Mapping[Output, list[Hypothesis]]:
        """Append a sequence for each prompt. A model that needs no steps returns its answers."""

    def log_probs(self, head: Head, sequences: np.ndarray, guidance: float) -> Tensor:
        """(sequences, streams, classes), in fp32. Guidance takes two halves, and gives one."""
        raise NotImplementedError

    def deeper_log_probs(
        self, head: Head, sequences: np.ndarray, guidance: float, chosen: Tensor
    ) -> Tensor:
        """If `log_probs` gave the first stream alone: the one after the (sequences, n) `chosen`."""
        raise NotImplementedError

    def advance(self, parents: np.ndarray, blocks: Sequence[Block]) -> None:
        """Sequence i becomes the old `parents[i]`, followed by row i of the blocks of cells.

        With no parents, all end.
        """
        raise NotImplementedError

    def keep(self, sequences: np.ndarray) -> None:
        """If it `runs_ahead`: the others turn out to have ended a token ago."""
        raise NotImplementedError
