"""The optimizer, its learning rate, and the length of a run."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from speechlm.config import TrainConfig

MOMENTS = "exp_avg", "exp_avg_sq"
DEFAULT_EPOCHS = 10
LONGEST_WARMUP = 100
LONGEST_VALID_INTERVAL = 500


def last_epoch(config: TrainConfig) -> int | None:
    if config.max_steps is None and config.max_epochs is None:
        return DEFAULT_EPOCHS
    return config.max_epochs


def planned_steps(config: TrainConfig, steps_per_epoch: int) -> int:
    epochs = last_epoch(config)
    limits = config.max_steps, None if epochs is None else epochs * steps_per_epoch
    return min(limit for limit in limits if limit is not None)


def valid_interval(config: TrainConfig, last_step: int) -> int:
    return config.valid_every or min(LONGEST_VALID_INTERVAL, _tenth(last_step))


def warmup_steps(config: TrainConfig, last_step: int) -> int:
    if config.warmup_steps is None:
        return min(LONGEST_WARMUP, _tenth(last_step))
    return config.warmup_steps


def _tenth(steps: int) -> int:
    return max(1, math.ceil(steps / 10))


def learning_rate(config: TrainConfig, step: int, last_step: int) -> float:
    """Of a run that was planned so long from its start. Steps count from 1."""
    warmup, end = warmup_steps(config, last_step), config.decay_end_step or last_step
    if step <= warmup:
        if config.warmup_shape == "log" and warmup > 1:
            risen = config.lr * math.log(step) / math.log(warmup)
        else:
            risen = config.lr * step / warmup
        return risen + (config.lr - risen) * config.warmup_start_ratio
    if config.schedule == "inverse_sqrt":
        return config.lr * math.sqrt(max(warmup, 1) / step)
    start = warmup
    if config.schedule == "wsd":
        start = max(warmup, end - (config.decay_steps or math.ceil(end / 5)))
    if config.schedule == "constant" or step <= start:
        return config.lr
    done = min(1, (step - start) / max(1, end - start))
    left = (1 + math.cos(math.pi * done)) / 2 if config.schedule == "cosine" else 1 - done
    return config.lr * (config.final_lr_ratio + (1 - config.final_lr_ratio) * left)


def mark_new(parameters: Iterable[torch.nn.Parameter]) -> None:
    """They take `train.new_lr`. A mark, since a pipeline gives parameters other names."""
    for parameter in parameters:
        vars(parameter)["is_new"] = True


def build_optimizer(model: torch.nn.Module, config: TrainConfig) -> torch.optim.AdamW:
    """A group's rate is to be the step's times its `lr_scale`."""
    new_scale = 1.0 if config.new_lr is None or not config.lr else config.new_lr / config.lr
    members = defaultdict(list)
    for parameter in model.parameters():
        if parameter.requires_grad:
            scale = new_scale if vars(parameter).get("is_new") else 1.0
            members[parameter.ndim <= 1, scale].append(parameter)
    groups = [
        {"params": params, "weight_decay": 0.0 if flat else config.weight_decay, "lr_scale": scale}
        for (flat, scale), params in sorted(members.items())
    ]
    betas = config.betas[0], config.betas[1]
    # The rate is set before each update; DeepSpeed may take a dummy step as it starts.
    return torch.optim.AdamW(groups, lr=0.0, betas=betas, eps=config.eps, fused=True)


def add_moments(adam: torch.optim.AdamW, parameter: Tensor) -> None:
    """As Adam would in its first step."""
    adam.state[parameter] = {key: torch.zeros_like(parameter) for key in MOMENTS}
    adam.state[parameter]["step"] = parameter.new_zeros(())


def set_clip_and_skip(adam: torch.optim.AdamW, norm: Tensor, clip_norm: float) -> None:
    """Inside Adam's kernel, so that the host asks the device for nothing."""
    # The fused kernel divides by the first, and does nothing if the second is 1.
    excess = ((norm + 1e-6) / clip_norm).clamp(min=1) if clip_norm else None
    vars(adam).update(grad_scale=excess, found_inf=(~norm.isfinite()).float())
