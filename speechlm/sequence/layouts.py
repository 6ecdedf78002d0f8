"""How a family of models lays an example out for training."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from speechlm.config import ModelConfig, from_plain
from speechlm.config.model import family_of
from speechlm.sequence.builder import Segment, TokenSequence
from speechlm.sequence.task import ASSISTANT
from speechlm.sequence.vocabulary import Vocabulary


class Layout(ABC):
    least_cost = 0
    """The positions that even the shortest example takes in a micro-batch."""
    takes_instructions = False
    """Whether it reads `Vocabulary.prompts`."""
    can_hide_context = False
    """Whether each row of a target holds the token before it, and the network takes PAD there."""

    def __init__(self, vocabulary: Vocabulary, config: Any) -> None:
        self.vocabulary, self._config = vocabulary, config

    @abstractmethod
    def example(self, task: str, segments: Sequence[Segment], seed: Sequence[int]) -> TokenSequence:
        """`seed` is the example's own, for anything that is drawn at random."""

    def dummy(self) -> TokenSequence:
        """The least work that uses the whole model."""
        segments = [self._blank(self.vocabulary.predicted[0], ASSISTANT)]
        return self.example(self.vocabulary.tasks[0], segments, [0])

    def _blank(self, tokenizer: str, role: str) -> Segment:
        space = self.vocabulary.spaces[tokenizer]
        kind = np.float32 if space.continuous else np.int64
        return Segment(tokenizer, role, np.zeros((1, space.streams), kind))


def layout_for(vocabulary: Vocabulary, config: ModelConfig | None = None) -> Layout:
    """With no `config`, that of the default model."""
    return family_of(config or from_plain(ModelConfig, {})).layout(vocabulary)
