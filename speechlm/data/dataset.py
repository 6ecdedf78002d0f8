"""What the trainer is given."""

from dataclasses import dataclass

import numpy as np

from speechlm.data.examples import ExampleSet
from speechlm.sequence.vocabulary import Vocabulary


@dataclass(frozen=True)
class Dataset:
    name: str
    """`task/set`, as in the logs."""
    examples: ExampleSet
    weight: float = 1.0
    loss_weight: float = 1.0
    augment: bool = True


@dataclass(frozen=True)
class TrainingData:
    vocabulary: Vocabulary
    train: list[Dataset]
    valid: list[Dataset]
    code_vectors: dict[str, np.ndarray]
    """For the tokenizers that have them."""


def clip_seconds(data: TrainingData) -> dict[str, list[float]]:
    """By task that begins with a clip: that of the median example, and that of the longest."""
    found: dict[str, list[float]] = {}
    for examples in (dataset.examples for dataset in data.train if len(dataset.examples)):
        task, order = examples.task, examples.lengths.argsort()
        if task.is_dialogue or not task.conditions:
            continue
        if rate := data.vocabulary.spaces[task.conditions[0].tokenizer].frame_rate:
            clips = (examples.segments(int(order[place]))[0] for place in (len(order) // 2, -1))
            own = [len(clip.tokens) / rate for clip in clips]
            found[task.name] = list(map(max, own, found.get(task.name, own)))
    return found
