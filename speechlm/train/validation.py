"""Which validations are the best."""

import logging
import math
from collections.abc import Collection

from speechlm.config import TrainConfig
from speechlm.errors import UserError, suggest
from speechlm.train.checkpoints import TrainState

logger = logging.getLogger(__name__)


def check_best_metric(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UserError(f"train.best_metric is {name!r}. {suggest(name, known)}")


def rank_validation(
    state: TrainState, record: dict[str, float], config: TrainConfig, higher_is_better: bool | None
) -> bool:
    """Enters this step in `state.best`, and returns whether it has a place there."""
    value = record.get(config.best_metric, math.nan)
    if higher_is_better is None:
        higher_is_better = config.best_metric.endswith(("accuracy", "step"))
    cost = -value if higher_is_better else value
    state.validations_since_best += 1
    if not (math.isfinite(cost) and math.isfinite(record["loss"])):
        logger.warning(f"validation at step {state.step} is not finite; it cannot be the best.")
        return False
    if not state.best or cost < state.best[0][0]:
        state.validations_since_best = 0
    # Of equals, the later has trained longer.
    ranked = sorted([*state.best, (cost, state.step)], key=lambda best: (best[0], -best[1]))
    steps = [step for _, step in ranked]
    no_worse_than_start = steps.index(0) + 1 if 0 in steps else len(steps)
    state.best = ranked[: min(no_worse_than_start, config.keep_best)]
    return (cost, state.step) in state.best


def is_out_of_patience(state: TrainState, config: TrainConfig) -> bool:
    return config.patience is not None and state.validations_since_best >= config.patience
