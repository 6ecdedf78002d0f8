"""What the settings that are `auto` come to on this hardware."""

from dataclasses import replace
from typing import Any

from speechlm.config import TrainConfig
from speechlm.errors import UserError
from speechlm.nn.network import Network
from speechlm.nn.precision import has_bf16_units, settled_precision
from speechlm.train.checkpoints import TrainState
from speechlm.train.deepspeed.accelerator import current_device, is_cpu, supports_bf16
from speechlm.train.ranks import Ranks


def tuned(
    config: TrainConfig, model: Network, saved: TrainState | None, ranks: Ranks
) -> TrainConfig:
    """Every rank must call it."""
    return replace(
        config,
        precision=_precision(config.precision, model, saved, ranks),
        compile=not is_cpu() if config.compile == "auto" else config.compile,
        micro_batch_tokens=config.first_micro_batch_tokens(ranks.count, is_cpu()),
    )


def _precision(wanted: str, model: Network, saved: TrainState | None, ranks: Ranks) -> Any:
    """It changes the result, so a resumed run keeps its own."""
    if saved is None or wanted != "auto":
        has_bf16 = all(ranks.gather(has_bf16_units(current_device())))
        return ranks.on_leader(lambda: settled_precision(model, wanted, has_bf16))
    if saved.precision == "bf16" and not supports_bf16():
        raise UserError(
            "this experiment began in bf16, which this device does not support, and another "
            "precision would change its result. Resume it on a device with bf16, or train "
            "again under another --tag."
        )
    return saved.precision
