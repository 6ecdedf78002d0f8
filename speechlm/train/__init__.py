"""The trainer, its checkpoints and loggers. contract.py says what it asks of a model and data."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from speechlm.train.ranks import join_ranks
    from speechlm.train.trainer import DeepSpeedTrainer

__all__ = ["DeepSpeedTrainer", "join_ranks"]


def __getattr__(name: str) -> Any:
    # Imported on demand, since the stages look at checkpoints without torch.
    if name not in __all__:
        raise AttributeError(f"module 'speechlm.train' has no attribute {name!r}")
    from speechlm.train import ranks, trainer

    return ranks.join_ranks if name == "join_ranks" else trainer.DeepSpeedTrainer
