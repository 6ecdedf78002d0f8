"""Updates that clip and skip inside Adam's kernel, so the host asks the device for nothing."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor, nn


def _set_clip_and_skip(adam: torch.optim.AdamW, norm: Tensor, clip_norm: float) -> None:
    # The fused kernel divides by the first, and does nothing if the second is 1.
    excess = ((norm + 1e-6) / clip_norm).clamp(min=1) if clip_norm else None
    vars(adam).update(grad_scale=excess, found_inf=(~norm.isfinite()).float())


class WholeUpdate:
    """Without ZeRO, it stands in for DeepSpeed's optimizer.

    That one writes a NaN into fp32 weights, and in bf16 waits for the device at every parameter.
    """

    def __init__(self, adam: torch.optim.AdamW, masters: dict[Tensor, Tensor], clip_norm: float):
        """`masters` has the fp32 tensor that Adam updates for each parameter: itself, or a copy."""
        self._adam, self._masters, self._clip_norm = adam, masters, clip_norm
        self.param_groups = adam.param_groups

    @torch.no_grad()
    def step(self) -> None:
        gradients = []
        for parameter, master in self._masters.items():
            # What a step does not use still decays.
            given = parameter.grad
            master.grad = torch.zeros_like(master) if given is None else given.float()
            gradients.append(master.grad)
        self.norm = nn.utils.get_total_norm(gradients)
        _set_clip_and_skip(self._adam, self.norm, self._clip_norm)
        self._adam.step()
        for parameter, master in self._masters.items():
            if parameter is not master:
                parameter.copy_(master)

    def zero_grad(self) -> None:
        for parameter, master in self._masters.items():
            parameter.grad = master.grad = None


class ShardedUpdate:
    """Under ZeRO, it takes over the checks in DeepSpeed's step, which all branch on the host.

    DeepSpeed is told that every gradient is sound. The loss scale waits for `settle`.
    """

    @staticmethod
    def supports(zero: Any) -> bool:
        """Not if the user's DeepSpeed config asks for an offloaded or otherwise special update."""
        if type(zero) not in (DeepSpeedZeroOptimizer, DeepSpeedZeroOptimizer_Stage3):
            return False
        special = "cpu_offload", "offload_optimizer", "torch_autocast_gradscaler"
        return not any(getattr(zero, name, None) for name in special)

    def __init__(self, zero: Any, adam: torch.optim.AdamW, clip_norm: float) -> None:
        self._zero, self._adam, self._clip_norm = zero, adam, clip_norm
        zero.clip_grad = 0.0
        zero.check_overflow = zero._update_scale = lambda *_, **__: None
        if isinstance(zero, DeepSpeedZeroOptimizer):
            zero.scaled_global_norm = lambda: self._measure(zero.params_in_partition)
        else:
            zero._get_norm_groups = lambda: [self._measure(zero.fp16_groups)]

    def settle(self, applied: bool) -> None:
        self._zero.loss_scaler.update_scale(not applied)

    def _measure(self, groups: Sequence[Sequence[Tensor]]) -> Tensor:
        shards = [
            shard
            for number, parameters in enumerate(groups)
            # Padding follows the shards.
            for shard, parameter in zip(
                self._zero.averaged_gradients[number], parameters, strict=False
            )
            # Of the stages that share a parameter, one counts it.
            if not getattr(parameter, "ds_pipe_replicated", False)
        ]
        squares = torch.zeros((), device=self._zero.device)
        if shards:
            squares += torch.stack(torch._foreach_norm(shards, 2, torch.float32)).square().sum()
        dist.all_reduce(squares)
        self.norm = squares.sqrt() / self._zero.loss_scale
        _set_clip_and_skip(self._adam, self.norm, self._clip_norm)
        return torch.zeros(())
