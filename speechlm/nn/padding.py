"""For a backbone that cannot keep packed sequences apart: a padded row for each."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from speechlm.uploading import on_device

# Runs the backbone on tensors that have one element for each row of the packed sequences.
Padded = Callable[..., Tensor]


def real_cells(lengths: Sequence[int]) -> np.ndarray:
    """(sequences, longest): what is not padding."""
    return np.arange(max(lengths)) < np.array(lengths)[:, None]


def padded(lengths: Sequence[int]) -> Padded:
    sizes, real = list(map(int, lengths)), real_cells(lengths)

    def run(body: Any, **rows: Tensor) -> Tensor:
        batch = {k: pad_sequence(list(x.split(sizes)), batch_first=True) for k, x in rows.items()}
        device = rows["inputs_embeds"].device
        mask, index = (on_device(x, device) for x in (real, np.flatnonzero(real)))
        hidden = body(**batch, attention_mask=mask.long(), use_cache=False)[0]
        return hidden.flatten(0, 1).index_select(0, index)

    return run


class EmbeddingHistory:
    """In place of a `KeyValueCache`: every step runs the whole sequences again."""

    def __init__(self) -> None:
        self._sequences: list[Tensor] = []

    @property
    def lengths(self) -> np.ndarray:
        return np.array([len(rows) for rows in self._sequences], np.int64)

    def add(self, lengths: list[int]) -> Padded:
        def run(body: Any, inputs_embeds: Tensor) -> Tensor:
            self._sequences += inputs_embeds.split(lengths)
            return padded(lengths)(body, inputs_embeds=inputs_embeds)

        return run

    def extend(self, body: Any, inputs_embeds: Tensor) -> Tensor:
        pairs = zip(self._sequences, inputs_embeds.split(1), strict=True)
        self._sequences = list(map(torch.cat, pairs))
        hidden = padded(self.lengths.tolist())(body, inputs_embeds=torch.cat(self._sequences))
        return hidden[torch.from_numpy(self.lengths.cumsum() - 1)]

    def select(self, sequences: np.ndarray) -> None:
        self._sequences = [self._sequences[number] for number in sequences]
