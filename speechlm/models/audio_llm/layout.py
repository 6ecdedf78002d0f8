"""A conversation, laid out as for any chat model."""

from typing import Any

from speechlm.models.causal_lm.layout import CausalLayout
from speechlm.sequence.vocabulary import Vocabulary


class AudioLLMLayout(CausalLayout):
    def __init__(self, vocabulary: Vocabulary, config: Any) -> None:
        super().__init__(vocabulary, config)
        # An encoder with a fixed window holds all of it in memory, however short the clip.
        if audio := vocabulary.spaces.get("audio"):
            self.least_cost = audio.max_frames or 0
