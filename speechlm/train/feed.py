"""A factory's batches as steps that all ranks take together."""

import inspect
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from speechlm.errors import UserError
from speechlm.train.checkpoints import Position
from speechlm.train.contract import IterFactory
from speechlm.train.deepspeed.accelerator import seed_torch
from speechlm.train.model_loss import describe
from speechlm.train.ranks import Ranks


class Step(NamedTuple):
    ids: Sequence[str]
    batch: Any
    is_borrowed: bool
    """This rank has run out. It runs another's batch at no weight, or ZeRO would wait for it."""
    position: Position
    """Once this step is taken."""
    flags: list[bool]
    """Whether any rank had raised each of `Feed.flags` when it fetched this step."""


class Feed:
    def __init__(self, factory: IterFactory, name: str, ranks: Ranks, seed: int) -> None:
        if not hasattr(factory, "build_iter"):
            raise UserError(
                f"the {name} data is {describe(factory)}. Give the trainer an object with "
                "a method build_iter(epoch), which yields (ids, batch)."
            )
        self._factory: Any = factory
        self._name, self._ranks, self._seed = name, ranks, seed
        self.flags: Callable[[], Sequence[bool]] = tuple
        """They travel with what the ranks tell each other of each step anyway."""
        self.steps_per_epoch: int | None = None
        if hasattr(factory, "steps_per_epoch"):
            self.steps_per_epoch = max(ranks.gather(factory.steps_per_epoch))
        takes_start = "start_step" in inspect.signature(factory.build_iter).parameters
        self.can_seek = takes_start and self.steps_per_epoch is not None

    def epoch(self, epoch: int, start_step: int = 0) -> Iterator[Step]:
        seed_torch(self._seed, epoch)  # A DataLoader then shuffles the same way after a resume.
        options = {"start_step": start_step} if start_step else {}
        items = self._checked(self._factory.build_iter(epoch, **options))
        position = Position(epoch, start_step, self._ranks.count, checksum=0)
        while (step := self._next_step(items, position)) is not None:
            position = step.position
            yield step
        if position.steps == 0:
            raise UserError(
                f"the {self._name} factory gave no batch in epoch {epoch}, on any rank. Check that "
                "it has data, and that each call of build_iter starts a new iterator."
            )
        if self.steps_per_epoch not in (None, position.steps):
            raise UserError(
                f"the {self._name} factory's steps_per_epoch is {self.steps_per_epoch}, but epoch "
                f"{epoch} had {position.steps} steps. Correct that attribute, or remove it."
            )

    def after(self, done: int, saved: Position | None, last_epoch: int | None) -> Iterator[Step]:
        """All steps but the first `done`, which ended at `saved` if the factory cannot seek."""
        if saved is not None:
            epoch, steps = saved.epoch, self._replay(saved)
        elif done and not self.can_seek:
            raise UserError(
                "this run began with a factory that has steps_per_epoch and takes start_step. "
                "Resume with that one, or train in another directory."
            )
        else:
            whole_epochs, start_step = divmod(done, self.steps_per_epoch or 1)
            epoch, steps = whole_epochs + 1, self.epoch(whole_epochs + 1, start_step)
        while last_epoch is None or epoch <= last_epoch:
            yield from steps
            epoch += 1
            steps = self.epoch(epoch)

    def _replay(self, saved: Position) -> Iterator[Step]:
        """The rest of an epoch. Its start is read again, and must be what it was."""
        if saved.ranks != self._ranks.count:
            raise UserError(
                f"this run began on {saved.ranks} rank(s), and its factory cannot seek, so on "
                f"{self._ranks.count} it would repeat or miss examples. Resume on {saved.ranks}, "
                "or train in another directory."
            )
        steps = self.epoch(saved.epoch)
        last_taken = next(itertools.islice(steps, saved.steps - 1, None), None)
        if last_taken is None or last_taken.position != saved:
            raise UserError(
                f"the first {saved.steps} batches of epoch {saved.epoch} have other ids than "
                "before the stop. To resume, build_iter must give the same batches for the same "
                "epoch: keep the data as it was, and seed any shuffling with the epoch."
            )
        return steps

    def _checked(self, items: Iterable[Any]) -> Iterator[tuple[list[str], Any]]:
        for item in items:
            is_pair = isinstance(item, tuple | list) and len(item) == 2
            if not (is_pair and isinstance(item[0], tuple | list | range)):
                raise UserError(
                    f"the {self._name} factory yielded {describe(item)}. It must yield "
                    "(ids, batch): a list of the examples' names, and what the model takes."
                )
            yield list(map(str, item[0])), item[1]

    def _next_step(self, items: Iterator[tuple[list[str], Any]], before: Position) -> Step | None:
        """None once every rank has run out. A rank's error stops them all."""
        own, problem = None, ""
        try:
            own = next(items, None)
        except UserError as error:
            problem = str(error)
        checksum = zlib.crc32(repr((self._ranks.rank, own[0])).encode()) if own else 0
        message = torch.tensor([bool(problem), own is not None, checksum, *self.flags()])
        problems, batches, checksum, *raised = map(int, self._ranks.sum(message).tolist())
        if problems:
            raise UserError(min(filter(None, self._ranks.gather(problem))))
        if not batches:
            return None
        position = before._replace(steps=before.steps + 1, checksum=before.checksum + checksum)
        lent = None
        if batches < self._ranks.count:
            lender = self._ranks.gather(own is not None).index(True)
            lent = self._ranks.broadcast(own and own[1], lender)
        ids, batch = own or ([], lent)
        return Step(ids, batch, own is None, position, list(map(bool, raised)))
