"""This process's place among the ranks, and what they tell each other."""

import itertools
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from speechlm.errors import UserError
from speechlm.train.deepspeed import internals
from speechlm.train.deepspeed.accelerator import current_device, take_device
from speechlm.train.interface import interface_to_others
from speechlm.train.placement import Place, check_ranks

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
_JOINS = itertools.count()
# If rank 0 dies meanwhile, its connections close, and that ends the wait.
_LEADERS_TIME = timedelta(days=14)


class Ranks:
    def __init__(self, *, own_group: bool = False) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self.is_rank_0 = self.rank == 0
        # Counts and flags travel on the host, so that they never stall an accelerator.
        own_group = own_group or dist.get_backend() != "gloo"
        self._group = dist.new_group(backend="gloo") if own_group else None

    def close(self) -> None:
        if self._group is not None:
            dist.destroy_process_group(self._group)

    def place(self, stages: int) -> Place:
        """As in DeepSpeed, the ranks of one stage are neighbours."""
        check_ranks(self.count, stages)
        stage, data_rank = divmod(self.rank, self.count // stages)
        return Place(stage, stages, data_rank, self.count // stages)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        total = values.to("cpu", torch.float64, copy=True)
        if self.count > 1:
            dist.all_reduce(total, group=self._group)
        return total

    def sum_on_device(self, values: torch.Tensor) -> torch.Tensor:
        """The host does not wait for it."""
        total = values.clone()
        dist.all_reduce(total)
        return total

    def broadcast(self, value: Result, source: int) -> Result:
        values = [value]
        dist.broadcast_object_list(values, src=source, group=self._group)
        return values[0]

    def gather(self, value: Result) -> list[Result]:
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, group=self._group)
        return values

    def send(self, value: object, rank: int) -> None:
        dist.send_object_list([value], rank, group=self._group)

    def receive(self, rank: int) -> Any:
        values = [None]
        dist.recv_object_list(values, rank, group=self._group)
        return values[0]

    def on_leader(self, action: Callable[[], Result]) -> Result:
        """Rank 0 acts; every rank gets the result, or stops if it was a user's error.

        It may take longer than the group's time-out, as decoding a validation set can.
        """
        succeeded = False
        result: Any = None
        try:
            if self.is_rank_0:
                succeeded, result = True, action()
        finally:
            self._wait_for_leader()
            succeeded, result = self.broadcast((succeeded, result), 0)
        if not succeeded:
            raise UserError("rank 0 has stopped; see its message.")
        return result

    def _wait_for_leader(self) -> None:
        """Not in a collective, whose time-out is the group's."""
        if self.is_rank_0:
            for rank in range(1, self.count):
                dist.send(torch.zeros(1), rank, group=self._group)
        elif waiting := dist.irecv(torch.zeros(1), 0, group=self._group):
            waiting.wait(_LEADERS_TIME)


def current_ranks(require_accelerator: bool = False) -> Ranks:
    """Unless this process has a group, it joins the one that torchrun set up, or is alone."""
    backend = take_device(require_accelerator)
    if dist.is_initialized():
        return Ranks()
    if "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ:
        store, rank, count = next(dist.rendezvous("env://"))
    else:
        store, rank, count = dist.HashStore(), 0, 1
    # A launcher keeps its store when it restarts its ranks, and when they join a second time.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    store = dist.PrefixStore(f"speechlm/{restarts}/{next(_JOINS)}", store)
    if count > int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        interface = interface_to_others(os.environ["MASTER_ADDR"], store, rank == count - 1)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    dist.init_process_group(backend, store=store, rank=rank, world_size=count)
    if rank == 0:
        logger.info(f"training on {current_device()}")
    return Ranks()


@contextmanager
def join_ranks(require_accelerator: bool = False) -> Iterator[Ranks]:
    """Like `current_ranks`, but a group that it joins is left at the end."""
    had_group = dist.is_initialized()
    try:
        yield current_ranks(require_accelerator)
    except RuntimeError as error:
        if not re.search("(closed|reset) by peer|Broken pipe", str(error)):
            raise
        raise UserError("another rank has stopped, so this one cannot go on.") from None
    if not had_group:
        dist.destroy_process_group()
        internals.forget_groups()
        # Gloo's threads need the interpreter lock to free the last tensors, and abort the process
        # if they still wait for it as Python exits. They cannot be joined while an engine lives.
        time.sleep(0.1)
