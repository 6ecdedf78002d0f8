"""The baseline beside a perplexity: each stream's token frequencies in the training data."""

from collections.abc import Sequence

import numpy as np

from speechlm.data.examples import ExampleSet
from speechlm.sequence.builder import Target, TokenSequence, build_example
from speechlm.sequence.delay import EMPTY
from speechlm.sequence.vocabulary import Vocabulary

MOST_EXAMPLES = 20_000


class UnigramModel:
    """Add-one smoothed, over the very tokens that the model is scored on, the end included."""

    def __init__(self, vocabulary: Vocabulary, sets: Sequence[ExampleSet]) -> None:
        counts = {
            name: np.ones((vocabulary.spaces[name].streams, vocabulary.classes(name)))
            for name in vocabulary.predicted
        }
        for examples in sets:
            for index in range(0, len(examples), -(-len(examples) // MOST_EXAMPLES)):
                example = build_example(vocabulary, examples.task.name, examples.segments(index))
                for target in example.targets:
                    np.add.at(counts[target.tokenizer], _cells(target), 1)
        self._costs = {n: -np.log(c / c.sum(axis=1, keepdims=True)) for n, c in counts.items()}

    def nll(self, example: TokenSequence) -> float:
        return sum(self._costs[t.tokenizer][_cells(t)].sum() for t in example.targets)


def _cells(target: Target) -> tuple[np.ndarray, np.ndarray]:
    """The stream and the value of each token."""
    rows, streams = np.nonzero(target.cells != EMPTY)
    return streams, target.cells[rows, streams]
