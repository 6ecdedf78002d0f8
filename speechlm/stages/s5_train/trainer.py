"""Part of stage 5: the trainer for an experiment's config and data."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from speechlm.config import Config
from speechlm.data.dataset import TrainingData
from speechlm.data.iter_factory import ShardedIterFactory
from speechlm.nn.network import Network
from speechlm.stages.s5_train.decoding import BestMetric
from speechlm.train import flops, start
from speechlm.train.checkpoints import Checkpoints
from speechlm.train.compiling import compile_model
from speechlm.train.deepspeed.accelerator import current_device, is_cpu
from speechlm.train.ranks import Ranks
from speechlm.train.shared_start import shared_start
from speechlm.train.token_loss import TokenLoss
from speechlm.train.trainer import DeepSpeedTrainer
from speechlm.train.tuning import tuned


def build_trainer(
    config: Config,
    data: TrainingData,
    digests: Mapping[str, str],
    directory: Path,
    ranks: Ranks,
    metric: BestMetric | None = None,
) -> DeepSpeedTrainer:
    saved = ranks.on_leader(lambda: Checkpoints(directory / "checkpoints").latest(quiet=True))

    def build() -> tuple[Network, str]:
        model = start.starting_model(config, data, digests, resuming=saved is not None)
        if saved is not None:
            start.check_frozen(model, config, saved.frozen_digest)
        return model, saved.frozen_digest if saved else start.frozen_digest(model, config)

    with shared_start(build, config, data.vocabulary, directory, ranks) as (model, frozen_digest):
        config = replace(config, train=tuned(config.train, model, saved, ranks))
        settings, place = config.train, ranks.place(config.train.pipeline_stages)
        factory = partial(
            ShardedIterFactory,
            vocabulary=data.vocabulary,
            tokens_per_step=settings.tokens_per_step,
            micro_batch_tokens=int(settings.micro_batch_tokens),
            rank=place.data_rank,
            world_size=place.data_ranks,
            seed=config.seed,
            model=config.model,
            accelerator=None if is_cpu() else current_device(),
        )
        if settings.compile:
            compile_model(model)
        if settings.activation_checkpointing:
            model.checkpoint_activations()
        criterion = TokenLoss(model, data.train, settings)
        criterion.peak_speed = flops.peak_tokens_per_second(model, settings.precision, ranks.count)
        return DeepSpeedTrainer(
            model,
            factory(data.train, augmentation=config.augment),
            factory(data.valid, shuffle=False) if data.valid else None,
            config=settings,
            directory=directory,
            seed=config.seed,
            evaluate=metric,
            higher_is_better=metric.higher_is_better if metric else None,
            criteria=(criterion, TokenLoss(model, data.valid, settings)),
            frozen_digest=None if config.model.stores_frozen_weights else frozen_digest,
            experiment=config,
        )
