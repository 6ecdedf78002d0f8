"""From tokens and frames to words and seconds."""

from typing import NamedTuple

import numpy as np

from speechlm.formats.transcript import Word
from speechlm.models.causal_lm.streaming.streams import Written
from speechlm.tokenizers.base import Tokenizer


class Speller(NamedTuple):
    tokenizer: Tokenizer
    frame_rate: float

    def words(self, written: Written, seconds: float) -> list[Word]:
        """Within audio of that length. What was written as one word may spell none, or several."""
        words = self.tokenizer.decode(np.array(written.tokens)[:, None]).split()
        bounds = np.linspace(written.start, written.end, len(words) + 1) / self.frame_rate
        times = bounds.clip(max=seconds).round(3).tolist()
        return list(map(Word, words, times, times[1:]))
