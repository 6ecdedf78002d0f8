"""Next-token probabilities for a batch of growing sequences, from a key-value cache."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from speechlm.data.packing import pack, pack_rows
from speechlm.models.causal_lm.network import MultiStreamLM
from speechlm.sequence.builder import TokenSequence
from speechlm.threads import fit_threads


class Predictor:
    """All its sequences write one target in `tokenizer`, and are at the same row of it."""

    def __init__(
        self,
        model: MultiStreamLM,
        tokenizer: str,
        prompts: Sequence[TokenSequence],
        unconditional: Sequence[TokenSequence] = (),
        guidance: float = 1.0,
    ) -> None:
        self._model, self._tokenizer, self._guidance = model, tokenizer, guidance
        self._guided = bool(unconditional)
        self._row = 0
        vocabulary = model.vocabulary
        space = vocabulary.spaces[tokenizer]
        self.end, self.delays = vocabulary.end(tokenizer), vocabulary.delays[tokenizer]
        self._banned = torch.zeros(space.streams, self.end + 1, dtype=torch.bool)
        self._banned[1:, self.end] = True
        if space.unknown is not None:
            self._banned[:, space.unknown] = True
        self._banned = self._banned.to(model.device)

        fit_threads()
        sequences = [*prompts, *unconditional]
        packed = pack(sequences, vocabulary)
        self._added_ids = [one.added_ids for one in sequences if one.added_ids is not None]
        self._cache = model.cache(packed.lengths, packed.prefixes)
        hidden = model.hidden(packed.inputs, self._cache.prefill())
        self._hidden = hidden[torch.from_numpy(np.cumsum(packed.lengths) - 1)]
        self.prompt_states = hidden.split(packed.lengths)

    def log_probs(self) -> Tensor:
        """(sequences, streams, classes). Only this tokenizer's head is asked."""
        scores = self._model.logits(self._tokenizer, self._hidden).log_softmax(dim=-1)
        if self._guided:
            # Only among the codes: guiding the end as well makes speech far too short or long.
            conditional, plain = scores[..., :-1].chunk(2)
            guided = (plain + self._guidance * (conditional - plain)).log_softmax(dim=-1)
            going_on = conditional.logsumexp(dim=-1, keepdim=True)
            scores = torch.cat([guided + going_on, scores[: len(guided), :, -1:]], dim=-1)
        return scores.masked_fill(self._banned, -torch.inf)

    def advance(self, parents: np.ndarray, cells: np.ndarray) -> None:
        """The new sequence i is the old `parents[i]`, followed by the (streams,) `cells[i]`."""
        fit_threads()
        if self._guided:
            parents = np.concatenate([parents, parents + len(self._hidden) // 2])
            cells = np.concatenate([cells, cells])
        self._cache.select(parents)
        rows = self._model.vocabulary.rows(self._tokenizer, cells)
        if self._added_ids:
            self._added_ids = [self._added_ids[parent] for parent in parents]
            added = [ids[min(self._row, len(ids) - 1)] for ids in self._added_ids]
            rows = np.hstack([rows, np.stack(added)])
        inputs = pack_rows([rows], self._cache.lengths)
        self._hidden = self._model.hidden(inputs, self._cache.extend())
        self._row += 1
