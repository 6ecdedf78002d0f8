"""This process's place among the ranks, and what they tell each other."""

import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from speechlm.errors import UserError
from speechlm.tokenizers.pretrained import use_true_fp32
from speechlm.train import placement
from speechlm.train.interface import interface_to_others

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class Ranks:
    def __init__(self) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self.is_rank_0 = self.rank == 0
        # Counts and flags travel on the host, so that they never stall an accelerator.
        self._group = None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")

    def place(self, stages: int) -> placement.Place:
        return placement.place(self.rank, self.count, stages)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        total = values.to("cpu", torch.float64, copy=True)
        if self.count > 1:
            dist.all_reduce(total, group=self._group)
        return total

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

    def to_leader(
        self, tensor: torch.Tensor | None, shape: torch.Size, source: int
    ) -> torch.Tensor | None:
        """On rank 0, an fp32 copy in host memory of the tensor that rank `source` gives."""
        if self.rank not in (0, source):
            return None
        copy = torch.empty(shape)
        if self.rank == source:
            assert tensor is not None
            copy.copy_(tensor.detach().reshape(shape))
        if not self.is_rank_0:
            dist.send(copy, 0, group=self._group)
        elif source:
            dist.recv(copy, source, group=self._group)
        return copy if self.is_rank_0 else None

    def on_leader(self, action: Callable[[], Result]) -> Result:
        """Rank 0 acts; every rank gets the result, or stops if it was a user's error."""
        outcome: list[Any] = [False, None]
        try:
            if self.is_rank_0:
                outcome = [True, action()]
        finally:
            dist.broadcast_object_list(outcome, src=0, group=self._group)
        if not outcome[0]:
            raise UserError("rank 0 has stopped; see its message.")
        return outcome[1]


@contextmanager
def join_ranks(require_accelerator: bool = False) -> Iterator[Ranks]:
    """Join the group that torchrun set up, or be a group of one."""
    # DeepSpeed would otherwise compile this op at the first start on a CPU.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # ZeRO-3 calls collectives by their old names, several times a step.
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
    accelerator = get_accelerator()
    backend = accelerator.communication_backend_name()
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    if accelerator.device_name() != "cpu":
        if local_rank >= accelerator.device_count():
            raise UserError(
                f"this node has {accelerator.device_count()} accelerators, too few for its ranks. "
                "Lower --ngpu."
            )
        accelerator.set_device(local_rank)
        use_true_fp32()
    elif require_accelerator:
        raise UserError(
            "DeepSpeed finds no accelerator here. Use --ngpu 0, or install a build of torch "
            "for your device (see docs/install.md). Nodes on one machine each need their own."
        )
    if "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ:
        store, rank, count = next(dist.rendezvous("env://"))
    else:
        store, rank, count = dist.HashStore(), 0, 1
    # A launcher that restarts its ranks keeps its store.
    store = dist.PrefixStore(f"speechlm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    if count > int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        interface = interface_to_others(os.environ["MASTER_ADDR"], store, rank == count - 1)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    dist.init_process_group(backend, store=store, rank=rank, world_size=count)
    if rank == 0:
        logger.info(f"training on {accelerator.current_device_name()}")
    try:
        yield Ranks()
    except RuntimeError as error:
        if not re.search("(closed|reset) by peer|Broken pipe", str(error)):
            raise
        raise UserError("another rank has stopped, so this one cannot go on.") from None
    dist.destroy_process_group()
