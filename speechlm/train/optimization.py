"""The optimizer, its learning rate, and the length of a run."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch

from speechlm.config import TrainConfig

DEFAULT_EPOCHS = 10
LONGEST_WARMUP = 100
LONGEST_VALID_INTERVAL = 500


def total_steps(config: TrainConfig, steps_per_epoch: int) -> int:
    by_epochs = None if config.max_epochs is None else config.max_epochs * steps_per_epoch
    limits = [limit for limit in (config.max_steps, by_epochs) if limit is not None]
    return min(limits, default=DEFAULT_EPOCHS * steps_per_epoch)


def valid_interval(config: TrainConfig, last_step: int) -> int:
    return config.valid_every or min(LONGEST_VALID_INTERVAL, _tenth(last_step))


def _tenth(steps: int) -> int:
    return max(1, math.ceil(steps / 10))


def learning_rate(config: TrainConfig, step: int, last_step: int) -> float:
    """Steps count from 1."""
    warmup = config.warmup_steps
    if warmup is None:
        warmup = min(LONGEST_WARMUP, _tenth(last_step))
    if step <= warmup:
        if config.warmup_shape == "log" and warmup > 1:
            risen = config.lr * math.log(step) / math.log(warmup)
        else:
            risen = config.lr * step / warmup
        return risen + (config.lr - risen) * config.warmup_start_ratio
    if config.schedule == "constant":
        return config.lr
    if config.schedule == "inverse_sqrt":
        return config.lr * math.sqrt(max(warmup, 1) / step)
    done = min(1, (step - warmup) / max(1, (config.decay_end_step or last_step) - warmup))
    left = 1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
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
