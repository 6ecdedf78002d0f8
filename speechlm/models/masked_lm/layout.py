"""An example as BERT reads it."""

from collections.abc import Sequence

import numpy as np

from speechlm.sequence.builder import Segment, Target, TokenSequence
from speechlm.sequence.delay import EMPTY
from speechlm.sequence.layouts import Layout
from speechlm.sequence.task import ASSISTANT


class MaskedLayout(Layout):
    """`[CLS] source [SEP] target [SEP]`, with a seeded share of the target masked."""

    def example(self, task: str, segments: Sequence[Segment], seed: Sequence[int]) -> TokenSequence:
        *conditions, target = segments
        masked = self.mask(target.tokens, seed)
        sequence = self.prompt(task, conditions, masked)
        labels = np.where(masked != target.tokens, target.tokens, EMPTY)
        return sequence._replace(targets=[sequence.targets[0]._replace(cells=labels)])

    def mask(self, tokens: np.ndarray, seed: Sequence[int]) -> np.ndarray:
        count = min(len(tokens), max(1, round(self._config.mask_share * len(tokens))))
        masked = tokens.copy()
        chosen = np.random.default_rng([*seed, 3]).choice(len(tokens), count, replace=False)
        masked[chosen] = self.vocabulary.spaces["text"].specials["mask"]
        return masked

    def prompt(self, task: str, conditions: Sequence[Segment], masked: np.ndarray) -> TokenSequence:
        """Its one target covers all of `masked`."""
        vocabulary = self.vocabulary
        separator = vocabulary.marker_row(ASSISTANT, "text")
        blocks = [vocabulary.task_row(task)]
        for segment in conditions:
            blocks += [vocabulary.rows(segment.tokenizer, segment.tokens), separator]
        first_row = sum(map(len, blocks))
        blocks += [vocabulary.rows("text", masked), separator]
        # BERT gives the second text of a pair another type, and a lone text the first's.
        prefix = first_row if conditions else sum(map(len, blocks))
        return TokenSequence(blocks, [Target("text", first_row, masked)], prefix=prefix)
