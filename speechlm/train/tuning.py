"""What the settings that are `auto` come to on this hardware."""

from dataclasses import replace
from typing import Any

from speechlm.config import TrainConfig
from speechlm.errors import UserError
from speechlm.nn.precision import has_bf16_units
from speechlm.train.checkpoints import TrainState
from speechlm.train.deepspeed.accelerator import current_device, is_cpu, supports_bf16
from speechlm.train.ranks import Ranks


def tuned(config: TrainConfig, saved: TrainState | None, ranks: Ranks) -> TrainConfig:
    """Every rank must call it."""
    return replace(
        config,
        precision=_precision(saved, ranks) if config.precision == "auto" else config.precision,
        compile=not is_cpu() if config.compile == "auto" else config.compile,
        micro_batch_tokens=config.first_micro_batch_tokens(ranks.count, is_cpu()),
    )


def _precision(saved: TrainState | None, ranks: Ranks) -> Any:
    """It changes the result, so a resumed run keeps its own."""
    if saved is None:
        return "bf16" if all(ranks.gather(has_bf16_units(current_device()))) else "fp32"
    if saved.precision == "bf16" and not supports_bf16():
        raise UserError(
            "this experiment began in bf16, which this device does not support, and another "
            "precision would change its result. Resume it on a device with bf16, or train "
            "again under another --tag."
        )
    return saved.precision
