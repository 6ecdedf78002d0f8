"""A causal LM's next-token probabilities, from a key-value cache."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from speechlm.data.packing import Inputs, input_tables, pack
from speechlm.generate.output import Block, Head, Output, Predictor
from speechlm.models.causal_lm.ctc import CtcPrefixes
from speechlm.models.causal_lm.loss import CTC
from speechlm.models.causal_lm.network import MultiStreamLM
from speechlm.nn.beam_cache import BeamCache
from speechlm.nn.cache import KeyValueCache
from speechlm.nn.padding import EmbeddingHistory
from speechlm.nn.replay import Replayed
from speechlm.sequence.builder import TokenSequence
from speechlm.uploading import on_device, taken

# One request's, with guidance. More rows hide the head's launches, and each number needs a graph.
MOST_REPLAYED_HEAD_ROWS = 2


class Prompt(NamedTuple):
    sequence: TokenSequence
    with_ctc: bool = False


class _Added(NamedTuple):
    """What the next rows of paced or aligned speech embed, beside its own tokens or instead."""

    ids: np.ndarray
    autoregressive: bool

    @classmethod
    def of(cls, prompt: TokenSequence) -> "_Added | None":
        return None if prompt.added_ids is None else cls(prompt.added_ids, prompt.autoregressive)

    def row(self, own: np.ndarray) -> np.ndarray:
        return np.append(own, self.ids[0]) if self.autoregressive else self.ids[0]

    def rest(self) -> "_Added":
        """The last row stands for all after it."""
        return self if len(self.ids) == 1 else self._replace(ids=self.ids[1:])


class CausalPredictor(Predictor):
    def __init__(self, model: MultiStreamLM) -> None:
        self._model, self._device = model, model.device
        if self._device.type != "cpu":
            self.prefill_size = 16_384
        self._step = Replayed(self._device)
        self._caches = KeyValueCache(self._device, self._step.replays), BeamCache()
        self._cache: KeyValueCache | BeamCache = self._caches[0]
        self._history = None if model.packs else EmbeddingHistory()
        self._hidden = torch.empty(0, model.width, device=self._device, dtype=model.dtype)
        self._added: list[_Added | None] = []
        self._voices: list[Tensor | None] = []
        self._banned: dict[Head, Tensor] = {}
        self._starts: dict[Head, tuple[Tensor, np.ndarray]] = {}
        self._heads: dict[Head, Replayed] = defaultdict(partial(Replayed, self._device))

    @property
    def runs_ahead(self) -> bool:
        return self._step.replays and self._history is None and not any(self._added)

    def slots(self, outputs: Sequence[Output]) -> float:
        """Beams that share their prompt count for what they store."""
        if not isinstance(self._cache_for(outputs), BeamCache):
            return super().slots(outputs)
        sizes = ((one.size, one.search.beam_size, one.bounds.max_frames) for one in outputs)
        return sum((prompt + beams * own) / (prompt + own) for prompt, beams, own in sizes)

    def _cache_for(self, outputs: Sequence[Output]) -> KeyValueCache | BeamCache:
        if self._added or self._device.type != "cpu" or not self._model.packs:
            return self._cache
        return self._caches[all(one.search.beam_size > 1 for one in outputs)]

    def add(self, new: Sequence[Output], running: Sequence[Output]) -> dict:
        prompts = [prompt for output in new for prompt in output.prompts]
        packed = pack([one.sequence for one in prompts], self._model.vocabulary)
        if self._history is not None:
            attend = self._history.add(packed.lengths)
        else:
            outputs, self._cache = [*running, *new], self._cache_for(new)
            slots = max(sum(one.sequences for one in outputs), len(self._added) + len(prompts))
            longest = max(
                one.size + one.bounds.max_frames + max(one.head.delays) for one in outputs
            )
            if self._cache.reserve(slots, longest):
                self._step.forget()
            prefixes = self._model.two_way(packed.lengths, packed.prefixes)
            attend = self._cache.add(packed.lengths, prefixes)
        # CTC reads the rows that are heard, and the first token follows from the last row.
        heard = [one.sequence.heard if one.with_ctc else range(0) for one in prompts]
        ends = np.cumsum(packed.lengths)
        rows = [
            end - n + np.array(own, int)
            for end, n, own in zip(ends, packed.lengths, heard, strict=True)
        ]
        wanted = on_device(np.concatenate([ends - 1, *rows]), self._device)
        embeddings = self._model.embed(packed.inputs)
        hidden = self._model.transform_rows(embeddings, packed.inputs.positions, attend, wanted)
        last, *states = hidden.split([len(prompts), *map(len, heard)])
        self._hidden = torch.cat([self._hidden, last])
        self._added += [_Added.of(one.sequence) for one in prompts]
        owners = (one for one in new for _ in one.prompts)
        for output, prompt, own in zip(owners, prompts, states, strict=True):
            voice = self._model.voice_copy(output.head.tokenizer)
            self._voices += voice.memories([prompt.sequence.voice], last) if voice else [None]
            if len(own):
                log_probs = self._model.logits(CTC, own).log_softmax(-1, dtype=torch.float32)
                classes = self._model.vocabulary.ctc_classes
                output.rescorer = CtcPrefixes(log_probs.cpu().numpy(), classes)
        return {}

    def log_probs(self, head: Head, sequences: np.ndarray, guidance: float) -> Tensor:
        return self.deeper_log_probs(head, sequences, guidance, None)

    def deeper_log_probs(
        self, head: Head, sequences: np.ndarray, guidance: float, chosen: Tensor | None
    ) -> Tensor:
        hidden = taken(self._hidden, sequences)
        if voice := self._model.voice_copy(head.tokenizer):
            memories = [self._voices[one] for one in sequences.tolist()]
            hidden = voice.attend(hidden, [1] * len(hidden), cast(list[Tensor], memories))
        if chosen is not None and guidance != 1:
            chosen = chosen.repeat(2, 1)
        given = [hidden] if chosen is None else [hidden, chosen]
        if self._step.replays and len(hidden) <= MOST_REPLAYED_HEAD_ROWS:
            scores = self._heads[head](partial(self._scores, head), *given).clone()
        else:
            scores = self._scores(head, *given)
        if guidance != 1:
            # Only among the codes: guiding the end as well makes speech far too short or long.
            conditional, plain = scores[..., :-1].chunk(2)
            guided = (plain + guidance * (conditional - plain)).log_softmax(dim=-1)
            going_on = conditional.logsumexp(dim=-1, keepdim=True)
            scores = torch.cat([guided + going_on, scores[: len(guided), :, -1:]], dim=-1)
        if head not in self._banned:
            banned = np.zeros((len(head.delays), scores.shape[2]), bool)
            banned[1:, head.end] = True
            if (unknown := self._model.vocabulary.spaces[head.tokenizer].unknown) is not None:
                banned[:, unknown] = True
            self._banned[head] = on_device(banned, self._device)
        first = 0 if chosen is None else chosen.shape[1]
        return scores.masked_fill_(self._banned[head][first : first + scores.shape[1]], -torch.inf)

    def _scores(self, head: Head, hidden: Tensor, chosen: Tensor | None = None) -> Tensor:
        logits = self._model.next_logits(head.tokenizer, hidden, chosen)
        scores = logits.log_softmax(-1, dtype=torch.float32)
        if (end := self._model.vocabulary.end(head.tokenizer)) != head.end:
            # The model ends with a token of its own, which a search expects as the last class.
            ends = {end, self._model.vocabulary.spaces[head.tokenizer].specials.get("end", end)}
            ending = torch.stack([scores[..., one] for one in ends], -1).amax(-1, keepdim=True)
            scores = torch.cat([scores, ending], -1)
            for one in ends:
                scores[..., one].fill_(-torch.inf)
        return scores

    def advance(self, parents: np.ndarray, blocks: Sequence[Block]) -> None:
        if not blocks:
            self.keep(parents)
            return
        self._select(parents)
        ids, scales = self._next_inputs(blocks)
        if self._history is not None:
            places = on_device(self._history.lengths, self._device)
            embeddings = self._embed(torch.from_numpy(ids), torch.from_numpy(scales), places)
            self._hidden = self._model.transform(embeddings, places, self._history.extend)
            return
        order, *plan = self._cache.plan_step()
        by_slot = self._step(self._extend, taken(ids, order), scales[order], *plan)
        self._hidden = taken(by_slot, self._cache.slots)

    def keep(self, sequences: np.ndarray) -> None:
        self._select(sequences)
        self._hidden = taken(self._hidden, sequences)

    def _select(self, sequences: np.ndarray) -> None:
        (self._cache if self._history is None else self._history).select(sequences)
        self._added = [self._added[one] for one in sequences.tolist()]
        self._voices = [self._voices[one] for one in sequences.tolist()]

    def _next_inputs(self, blocks: Sequence[Block]) -> tuple[Any, np.ndarray]:
        """The ids and their scales, as (sequences, width): a recorded step has fixed shapes."""
        vocabulary, (head, cells) = self._model.vocabulary, blocks[0]
        if isinstance(cells, Tensor):  # Then all are of one head, and no cell is empty.
            if head not in self._starts:
                zeros = np.zeros((1, cells.shape[1]), np.int64)
                ids, scales = input_tables([vocabulary.rows(head.tokenizer, zeros)])
                self._starts[head] = on_device(ids, self._device), scales
            starts, scales = self._starts[head]
            if len(blocks) > 1:
                cells = torch.cat([own for _, own in blocks])
            if head.end != vocabulary.end(head.tokenizer):  # That class has no embedding.
                cells = cells.clamp(max=head.end - 1)
            return cells + starts, scales.repeat(len(cells), 0)
        rows = [vocabulary.rows(head.tokenizer, cells) for head, cells in blocks]
        if any(self._added):
            pairs = zip((row for block in rows for row in block), self._added, strict=True)
            rows = [(added.row(row) if added else row)[None] for row, added in pairs]
            self._added = [added and added.rest() for added in self._added]
        return input_tables(rows)

    def _embed(self, ids: Tensor, scales: Tensor, places: Tensor) -> Tensor:
        offsets = torch.arange(0, ids.numel(), ids.shape[1], device=ids.device)
        return self._model.embed(Inputs(ids.flatten(), scales.flatten(), offsets, places))

    def _extend(self, ids: Tensor, scales: Tensor, places: Tensor, visible: Tensor) -> Tensor:
        embeddings = self._embed(ids, scales, places)
        return self._model.transform(embeddings, places, self._cache.extend(places, visible))
