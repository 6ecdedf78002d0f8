"""One input to a decoder, and what becomes of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from speechlm.formats.transcript import Word
from speechlm.generate.hypothesis import Hypothesis
from speechlm.sequence.builder import Segment
from speechlm.sequence.task import ASSISTANT

TOO_LONG = "too long for the model"
NO_WORDS = Hypothesis(np.empty((0, 1), np.int64), 0.0, False)


@dataclass(eq=False)
class Request:
    """`Decoder.answer` fills in `outputs`, or `problem`."""

    segments: list[Segment]
    """The conditions; for a dialogue, all turns so far."""
    targets: list[str]
    """The tokenizer of each target to write."""
    seed: Sequence[int]
    given: np.ndarray | None = None
    """Tokens with which the last target starts, or in which the model fills gaps."""
    language: str | None = None
    """One of `Decoder.languages`."""
    usual_language: Callable[[], str] | None = None
    """Gives that of the speech around a clip which is too short to tell its own for sure."""
    context: str = ""
    """For a decoder that `takes_context`: text that came before, or shows how to spell."""
    retries_loops: bool = False
    """The decoder may search again, with beams, where its output loops."""
    spells_numbers: bool = False
    """The decoder may avoid digits, as the text that its output is compared with does."""
    keeps_encoding: bool = False
    """The decoder may leave in `encoding` what spares `token_losses` hearing the audio again."""
    stretch: float = 1.0
    """For paced speech: its length, as a share of the usual one."""
    on_tokens: Callable[[np.ndarray, bool], None] | None = None
    """As in `Output`, for the last target. After a second try, they may start otherwise."""
    outputs: list[list[Hypothesis]] = field(default_factory=list)
    """For each target, its hypotheses, best first."""
    problem: str | None = None
    encoding: Any = None
    heard_language: str | None = None
    no_speech: float | None = None
    """The probability that the recording has none, from a model that can tell."""
    words: Sequence[Word] | None = None
    """With their times in the clip, from a decoder that learns them as it writes."""
    emitted: list[float] = field(default_factory=list)
    """From a streaming decoder: for each of `words`, the seconds that it had heard by then."""

    @property
    def is_at_last_target(self) -> bool:
        return len(self.outputs) == len(self.targets) - 1

    def history(self) -> list[Segment]:
        written = zip(self.targets, self.outputs, strict=False)
        return [*self.segments, *(Segment(name, ASSISTANT, out[0].tokens) for name, out in written)]
