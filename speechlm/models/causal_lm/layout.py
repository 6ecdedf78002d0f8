"""An example as `build_example` lays it out, with the transcript that CTC needs."""

from collections.abc import Sequence

from speechlm.sequence.builder import (
    Segment,
    TokenSequence,
    Transcript,
    build_example,
)
from speechlm.sequence.layouts import Layout
from speechlm.sequence.task import ASSISTANT


class CausalLayout(Layout):
    def example(self, task: str, segments: Sequence[Segment], seed: Sequence[int]) -> TokenSequence:
        sequence = build_example(self.vocabulary, task, segments)
        if self._config.ctc_weight and sequence.heard:
            first = next(segment for segment in segments if segment.role == ASSISTANT)
            if first.tokenizer == "text":
                classes = self.vocabulary.ctc_classes[first.tokens[:, 0]]
                return sequence._replace(transcript=Transcript(classes, self._config.ctc_weight))
        return sequence
