"""An example, in the chat template or between markers, with the transcript that CTC needs."""

from collections.abc import Sequence

import numpy as np

from speechlm.errors import UserError
from speechlm.sequence.builder import (
    Segment,
    TokenSequence,
    Transcript,
    build_example,
    build_prompt,
)
from speechlm.sequence.layouts import Layout
from speechlm.sequence.prompts import Seed
from speechlm.sequence.task import ASSISTANT, USER


class CausalLayout(Layout):
    takes_instructions = True
    can_hide_context = True

    def example(self, task: str, segments: Sequence[Segment], seed: Sequence[int]) -> TokenSequence:
        vocabulary = self.vocabulary
        if task in vocabulary.templated:
            sequence = vocabulary.prompts.lay_out(vocabulary, task, segments, seed)
        else:
            sequence = build_example(vocabulary, task, self._instructed(task, segments, seed))
        if self._config.ctc_weight and sequence.heard:
            first = next(segment for segment in segments if segment.role == ASSISTANT)
            if first.tokenizer == "text":
                classes = self.vocabulary.ctc_classes[first.tokens[:, 0]]
                return sequence._replace(transcript=Transcript(classes, self._config.ctc_weight))
        return sequence

    def prompt(
        self, task: str, segments: Sequence[Segment], tokenizer: str, frames: int = 0
    ) -> TokenSequence:
        """All that comes before a target in `tokenizer`. A paced one is to last `frames`."""
        vocabulary = self.vocabulary
        if task in vocabulary.templated:
            segments = segments or [Segment("text", USER, np.empty((0, 1), np.int64))]
            if segments[-1].role == ASSISTANT:
                raise UserError("the assistant spoke last, so there is nothing to answer")
            return vocabulary.prompts.lay_out(vocabulary, task, segments, None)
        segments = self._instructed(task, segments, None)
        return build_prompt(vocabulary, task, segments, tokenizer, frames)

    def dummy(self) -> TokenSequence:
        """A template would refuse an answer to nothing."""
        segments = [self._blank(self.vocabulary.predicted[0], ASSISTANT)]
        return build_example(self.vocabulary, self.vocabulary.tasks[0], segments)

    def _instructed(self, task: str, segments: Sequence[Segment], seed: Seed) -> Sequence[Segment]:
        prompts = self.vocabulary.prompts
        return prompts.instructed(task, segments, seed) if prompts else segments
