"""One rank's share of every step."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from speechlm.config import AugmentConfig, ModelConfig
from speechlm.data.augment import augment, mask_spans
from speechlm.data.dataset import Dataset
from speechlm.data.espnet_base import AbsIterFactory
from speechlm.data.micro_batch import MicroBatch
from speechlm.data.packing import pack
from speechlm.data.plan import EpochPlan, Examples, StepPlan, partition_step
from speechlm.errors import UserError
from speechlm.sequence.layouts import layout_for
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.tokenizers.token_store import UnreadableTokens

# How many steps a thread loads in the background.
STEPS_AHEAD = 2


class Step(NamedTuple):
    """Unpacks as ESPnet's `(ids, batch)` does."""

    ids: list[str]
    micro_batches: list[MicroBatch]


class ShardedIterFactory(AbsIterFactory):
    """All ranks yield the same number of steps, and of micro-batches in each."""

    def __init__(
        self,
        datasets: Sequence[Dataset],
        vocabulary: Vocabulary,
        *,
        tokens_per_step: int,
        micro_batch_tokens: int,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        shuffle: bool = True,
        augmentation: AugmentConfig | None = None,
        model: ModelConfig | None = None,
        accelerator: torch.device | None = None,
    ) -> None:
        """Batches for an `accelerator` come in pinned memory."""
        self._layout = layout_for(vocabulary, model)
        self._datasets, self._vocabulary = datasets, vocabulary
        self._micro_batch_tokens, self._rank, self._ranks = micro_batch_tokens, rank, world_size
        self._seed, self._shuffle, self._accelerator = seed, shuffle, accelerator
        self._augmentation = None if augmentation == AugmentConfig() else augmentation
        lengths = [dataset.examples.lengths for dataset in datasets]
        weights = [dataset.weight for dataset in datasets]
        self._plan = StepPlan(lengths, weights, tokens_per_step, seed)
        self.steps_per_epoch = self._plan.steps_per_epoch

    def build_iter(
        self, epoch: int, shuffle: bool | None = None, *, start_step: int = 0
    ) -> Iterator[Step]:
        """The steps of an epoch, without the first `start_step`, which are not read."""
        plan = self._plan.epoch(epoch, self._shuffle if shuffle is None else shuffle)
        pool = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
        pending: deque[Future[Step]] = deque()
        try:
            for number in range(start_step, self.steps_per_epoch):
                pending.append(pool.submit(self._load_step, plan, epoch, number))
                if len(pending) > STEPS_AHEAD:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def dummy(self) -> MicroBatch:
        """Work of no weight, which keeps a rank in step."""
        sequences = [self._layout.dummy()]
        packed = pack(sequences, self._vocabulary)
        return MicroBatch(packed, torch.tensor([0]), torch.zeros(1), [], sequences, np.zeros(1))

    def _load_step(self, plan: EpochPlan, epoch: int, number: int) -> Step:
        examples = plan.step(number)
        costs = np.empty_like(examples.lengths)
        for source in np.unique(examples.datasets):
            own = examples.datasets == source
            costs[own] = self._datasets[source].examples.most_positions(examples.indices[own])
        costs = np.maximum(costs, self._layout.least_cost)
        mine = partition_step(costs, self._ranks, self._micro_batch_tokens)[self._rank]
        batches = [self._load_batch(examples, members, costs[members], epoch) for members in mine]
        if self._accelerator is not None:
            # A new thread would take memory on the first device, which is another rank's.
            torch.accelerator.set_device_index(self._accelerator)
            batches = [batch.pinned() for batch in batches]
        return Step([name for batch in batches for name in batch.ids], batches)

    def _load_batch(
        self, examples: Examples, members: list[int], costs: np.ndarray, epoch: int
    ) -> MicroBatch:
        if not members:
            return self.dummy()
        sequences, seeds, numbers, ids = [], [], [], []
        for member in members:
            number, index = int(examples.datasets[member]), examples.indices[member]
            dataset = self._datasets[number]
            try:
                segments = dataset.examples.segments(index)
            except UnreadableTokens as error:
                raise UserError(
                    f"the tokens of {dataset.examples.id(index)} in {dataset.name} "
                    f"cannot be read: {error}"
                ) from None
            seed = [self._seed, epoch, examples.draws[member]]
            if self._augmentation is not None:
                generator = np.random.default_rng([*seed, 1])
                voice = self._vocabulary.copied_voices.get(dataset.examples.task.name)
                settings = self._vocabulary, self._augmentation, dataset.augment
                segments = augment(segments, *settings, generator, voice)
            sequence = self._layout.example(dataset.examples.task.name, segments, seed)
            if self._augmentation is not None and dataset.augment:
                sequence = mask_spans(sequence, self._augmentation, generator)
            sequences.append(sequence)
            seeds.append(int(np.random.SeedSequence([*seed, 2]).generate_state(1, np.uint64)[0]))
            numbers.append(number)
            ids.append(dataset.examples.id(index))
        weights = torch.tensor([self._datasets[number].loss_weight for number in numbers])
        packed = pack(sequences, self._vocabulary, seeds)
        return MicroBatch(packed, torch.tensor(numbers), weights, ids, sequences, costs)
