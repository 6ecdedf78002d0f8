"""Every use of what DeepSpeed does not promise to keep, each with its reason.

This is the file to check against a new release of DeepSpeed.
"""

from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.engine import BFLOAT16, ZERO_OPTIMIZATION, DeepSpeedEngine
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from deepspeed.utils import groups
from torch import Tensor

from speechlm.train.deepspeed.whole_update import WholeUpdate
from speechlm.train.optimization import add_moments, set_clip_and_skip

_SCALER_FIELDS = "cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis"


def never_compile_operators() -> None:
    """On a CPU it would compile one at the first start, and hang on the lock of a killed build.

    Reading the table would fill it, which runs a compiler and takes over a second.
    """
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}


def forget_topology() -> None:
    """A new engine would take over that of an earlier pipeline."""
    groups.mpu = None


def forget_groups() -> None:
    """It keeps its copy of the process group after that has been destroyed."""
    groups._WORLD_GROUP = None


def initialize(model: torch.nn.Module, adam: torch.optim.AdamW, settings: dict[str, Any]) -> Any:
    """For fp32 sums under ZeRO-1, DeepSpeed would take a bf16 optimizer that cannot skip a step."""
    choose = DeepSpeedEngine._do_optimizer_sanity_check

    def choose_zero(*arguments: Any) -> str | None:
        return ZERO_OPTIMIZATION if (kind := choose(*arguments)) == BFLOAT16 else kind

    with patch.object(DeepSpeedEngine, "_do_optimizer_sanity_check", choose_zero):
        return deepspeed.initialize(model=model, optimizer=adam, config=settings)[0]


def partitioner(settings: dict[str, Any]) -> Callable[[torch.nn.Parameter], None]:
    """Under ZeRO-3, it replaces a parameter by this rank's shard of rank 0's.

    `zero.Init` takes only whole modules, and a second one would set up its groups again.
    """
    init = cache(lambda: deepspeed.zero.Init(torch.nn.Module(), config_dict_or_path=settings))
    return lambda parameter: init()._convert_to_zero_parameters([parameter])


def shard(parameter: Any) -> slice:
    """The elements that this rank updates under ZeRO. DeepSpeed tells only by gathering them."""
    if hasattr(parameter, "ds_tensor"):
        size = parameter.ds_tensor.ds_numel
        return slice(dist.get_rank() * size, (dist.get_rank() + 1) * size)
    if parameter._hp_mapping is None:
        return slice(0)
    address = parameter._hp_mapping.lp_fragment_address
    return slice(address.start, address.start + address.numel)


def fragment(parameter: Any, moment: str | None) -> Tensor:
    """Their master weights or moment under ZeRO-1 and 2, whose getters would gather the whole."""
    return parameter._hp_mapping.get_hp_fragment(moment)


def create_moments(engine: Any, adam: torch.optim.AdamW) -> None:
    """Under ZeRO. The setters for a saved state fail until Adam has made its tensors in a step."""
    zero = engine.optimizer
    if isinstance(zero, DeepSpeedZeroOptimizer_Stage3):
        for number, shard in enumerate(zero.fp32_partitioned_groups_flat):
            add_moments(zero._sub_group_optimizer(number), shard)
    else:
        for group in adam.param_groups:
            add_moments(adam, group["params"][0])
        zero._lazy_init_hp_params_optimizer_state()


def loss_scaler_state(engine: Any) -> dict[str, float]:
    """DeepSpeed saves it only within checkpoints of its own, which are pickles."""
    scaler = getattr(engine.optimizer, "loss_scaler", None)
    return {name: getattr(scaler, name) for name in _SCALER_FIELDS if hasattr(scaler, name)}


def restore_loss_scaler(engine: Any, state: dict[str, float]) -> None:
    """Another ZeRO stage has another scaler, so only what this one has is set."""
    for name in state.keys() & loss_scaler_state(engine).keys():
        setattr(engine.optimizer.loss_scaler, name, state[name])


def replace_shape_messages(
    engine: Any, send: Callable[[int], None], receive: Callable[[int], Tensor]
) -> None:
    """A pipeline would send shapes and the loss through the device, and wait for them there.

    Both functions are given the other side's rank. `receive` returns the buffer for the values.
    """
    rank_of = engine.grid.stage_to_global
    engine._send_tensor_meta = lambda _, stage: send(rank_of(stage))
    engine._recv_tensor_meta = lambda stage: receive(rank_of(stage))
    engine._aggregate_total_loss = lambda: torch.zeros(())


def tie_gradient_sums(engine: Any) -> None:
    """A pipeline adds up the `grad` of tied weights, but ZeRO-1 keeps fp32 sums elsewhere."""
    tied = engine.module.get_tied_weights_and_groups()
    summed = engine.optimizer.get_gradient_for_reduction
    engine.module.get_tied_weights_and_groups = lambda: [
        (SimpleNamespace(grad=summed(weight)), group) for weight, group in tied
    ]


def replace_optimizer(engine: Any, adam: torch.optim.AdamW, clip_norm: float) -> WholeUpdate:
    """Without ZeRO, DeepSpeed's writes a NaN into fp32 weights, and in bf16 waits for each one."""
    masters = [group["params"] for group in adam.param_groups]
    working = getattr(engine.optimizer, "fp16_groups", masters)
    master_of: dict[Tensor, Tensor] = {}
    for parameters, copies in zip(working, masters, strict=True):
        master_of.update(zip(parameters, copies, strict=True))

    def average(gradients: list[Tensor]) -> None:
        if dist.get_world_size() > 1:  # Alone, it would still copy them to a buffer and back.
            engine.buffered_allreduce_fallback(gradients, engine.zero_reduce_bucket_size())

    engine.optimizer = WholeUpdate(adam, master_of, clip_norm, average)
    engine.enable_backward_allreduce = False
    return engine.optimizer


class ShardedUpdate:
    """Under ZeRO, it takes over the checks in DeepSpeed's step, which all branch on the host.

    DeepSpeed is told that every gradient is sound. The loss scale waits for `settle`.
    """

    @staticmethod
    def supports(engine: Any) -> bool:
        """Not if the user's DeepSpeed config asks for an offloaded or otherwise special update."""
        zero = engine.optimizer
        if type(zero) not in (DeepSpeedZeroOptimizer, DeepSpeedZeroOptimizer_Stage3):
            return False
        special = "cpu_offload", "offload_optimizer", "torch_autocast_gradscaler"
        return not any(getattr(zero, name, None) for name in special)

    def __init__(self, engine: Any, adam: torch.optim.AdamW, clip_norm: float) -> None:
        zero = engine.optimizer
        self._zero, self._adam, self._clip_norm = zero, adam, clip_norm
        zero.clip_grad = 0.0
        zero.check_overflow = zero._update_scale = lambda *_, **__: None
        if isinstance(zero, DeepSpeedZeroOptimizer):
            zero.scaled_global_norm = lambda: self._measure(zero.params_in_partition)
        else:
            zero._get_norm_groups = lambda: [self._measure(zero.fp16_groups)]

    def settle(self, applied: bool) -> None:
        self._zero.loss_scaler.update_scale(not applied)

    def _measure(self, parameter_groups: Sequence[Sequence[Tensor]]) -> Tensor:
        shards = [
            shard
            for number, parameters in enumerate(parameter_groups)
            # Padding follows the shards.
            for shard, parameter in zip(self._gradients(number), parameters, strict=False)
            # Of the stages that share a parameter, one counts it.
            if not getattr(parameter, "ds_pipe_replicated", False)
        ]
        squares = torch.zeros((), device=self._zero.device)
        if shards:
            squares += torch.stack(torch._foreach_norm(shards, 2, torch.float32)).square().sum()
        dist.all_reduce(squares)
        self.norm = squares.sqrt() / self._zero.loss_scale
        set_clip_and_skip(self._adam, self.norm, self._clip_norm)
        return torch.zeros(())

    def _gradients(self, group: int) -> list[Tensor]:
        shards = self._zero.averaged_gradients[group]
        return [shard for shard in shards if not getattr(shard, "_zero_padding", False)]
