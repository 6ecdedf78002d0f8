"""The optimizer, its learning rate, and the length of a run."""

import math

import torch

from speechlm.config import TrainConfig

DEFAULT_EPOCHS = 10


def total_steps(config: TrainConfig, steps_per_epoch: int) -> int:
    by_epochs = None if config.max_epochs is None else config.max_epochs * steps_per_epoch
    limits = [limit for limit in (config.max_steps, by_epochs) if limit is not None]
    return min(limits, default=DEFAULT_EPOCHS * steps_per_epoch)


def learning_rate(config: TrainConfig, step: int, last_step: int) -> float:
    """Steps count from 1."""
    warmup = config.warmup_steps
    if step <= warmup:
        return config.lr * step / warmup
    if config.schedule == "constant":
        return config.lr
    if config.schedule == "inverse_sqrt":
        return config.lr * math.sqrt(max(warmup, 1) / step)
    done = (step - warmup) / (last_step - warmup)
    left = 1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return config.lr * (config.final_lr_ratio + (1 - config.final_lr_ratio) * left)


def build_optimizer(model: torch.nn.Module, config: TrainConfig) -> torch.optim.AdamW:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trainable if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    betas = config.betas[0], config.betas[1]
    # The rate is set before each update; DeepSpeed may take a dummy step as it starts.
    return torch.optim.AdamW(groups, lr=0.0, betas=betas, eps=config.eps, fused=True)
