"""The training loop: when to log, validate, save and stop."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from speechlm.config import Config
from speechlm.data.dataset import Dataset, TrainingData
from speechlm.data.iter_factory import ShardedIterFactory, Step
from speechlm.errors import UserError
from speechlm.nn.network import Network
from speechlm.signals import StopRequest
from speechlm.train import optimization, start, statistics
from speechlm.train.checkpoints import MOMENTS, WEIGHTS, Checkpoints, TrainState
from speechlm.train.engine import Engine
from speechlm.train.loggers import Loggers
from speechlm.train.monitor import Monitor
from speechlm.train.pipeline import Pipeline
from speechlm.train.ranks import Ranks
from speechlm.train.stepper import Stepper, Update

logger = logging.getLogger(__name__)


class Trainer:
    """Every rank holds the same state and takes the same decisions; rank 0 writes."""

    def __init__(
        self,
        config: Config,
        data: TrainingData,
        tokenizer_digests: Mapping[str, str],
        directory: Path,
        ranks: Ranks,
    ) -> None:
        self._config, self._data, self._directory, self._ranks = config, data, directory, ranks
        self._place = ranks.place(config.train.pipeline_stages)
        self._auxiliary_loss = config.model.auxiliary_loss
        statistics.check_best_metric(config.train.best_metric, data.valid, self._auxiliary_loss)
        self._train_steps = self._factory(data.train, training=True)
        self._valid_steps = self._factory(data.valid, training=False)
        self._last_step = optimization.total_steps(config.train, self._train_steps.steps_per_epoch)
        self._checkpoints = Checkpoints(directory / "checkpoints")
        saved = ranks.on_leader(self._checkpoints.latest)
        self._state = saved or TrainState(unlogged_sums=statistics.no_sums(data.train).tolist())
        self._is_fresh = saved is None

        model = self._build_model(saved, tokenizer_digests)
        trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
        share = "" if all(p.requires_grad for p in model.parameters()) else f", {trainable:,} train"
        stages = f" in {self._place.stages} stages" if self._place.stages > 1 else ""
        logger.info(
            f"{sum(p.numel() for p in model.parameters()):,} parameters{share}; "
            f"{self._last_step} steps, {self._train_steps.steps_per_epoch} an epoch; "
            f"{ranks.count} rank(s){stages}, "
            f"ZeRO-{config.train.zero_stage}, {config.train.precision}"
        )
        self._engine = (
            Pipeline(model, config, ranks, self._train_steps.dummy().packed)
            if self._place.stages > 1
            else Engine(model, config, ranks)
        )
        self._stepper = Stepper(self._engine, config, ranks)
        if saved is not None:
            self._resume(saved)
        self._saved_at = time.monotonic()

    def run(self) -> TrainState:
        """Train to the end, or until a signal asks for a stop."""
        state, settings = self._state, self._config.train
        logged = -1 if self._is_fresh else state.step
        loggers = Loggers(self._directory, self._config, logged) if self._ranks.is_rank_0 else None
        valid_every = optimization.valid_interval(settings, self._last_step)
        monitor = Monitor(loggers, state.step, self._last_step)
        try:
            with StopRequest() as stop:
                if self._is_fresh and (self._last_step == 0 or settings.keep_start != "never"):
                    self._validate(monitor)
                    state.finished = self._last_step == 0
                    self._save()
                for step in monitor.timed(self._remaining_steps()):
                    stopping, overdue = self._take_step(step, monitor, stop)
                    state.finished = state.step == self._last_step
                    is_best = False
                    if state.finished or state.step % valid_every == 0:
                        is_best = self._validate(monitor)
                    due = overdue or state.step % settings.save_every == 0
                    if due or is_best or stopping or state.finished:
                        self._save()
                    if stopping:
                        break
        finally:
            if loggers is not None:
                loggers.close()
        return state

    def _factory(self, datasets: Sequence[Dataset], training: bool) -> ShardedIterFactory:
        return ShardedIterFactory(
            datasets,
            self._data.vocabulary,
            tokens_per_step=self._config.train.tokens_per_step,
            micro_batch_tokens=self._config.train.micro_batch_tokens,
            rank=self._place.data_rank,
            world_size=self._place.data_ranks,
            seed=self._config.seed,
            shuffle=training,
            augmentation=self._config.augment if training else None,
            model=self._config.model,
        )

    def _build_model(self, saved: TrainState | None, digests: Mapping[str, str]) -> Network:
        config = self._config
        model = start.starting_model(config, self._data, digests, resuming=saved is not None)
        if saved is None:
            self._state.frozen_digest = start.frozen_digest(model, config)
        else:
            start.check_frozen(model, config, saved.frozen_digest)
            weights = load_file(self._checkpoints.path(saved.step) / WEIGHTS)
            model.load_state_dict(weights, strict=False)
        for layer in model.layers() if config.train.compile else ():
            # Not `layer.compile()`: hooks and recomputation must stay outside the compiled code.
            layer.forward = torch.compile(layer.forward, dynamic=True)
        if config.train.activation_checkpointing:
            model.checkpoint_activations()
        return model

    def _resume(self, saved: TrainState) -> None:
        path = self._checkpoints.path(saved.step)
        logger.info(f"resuming from {path}")
        self._stepper.train(self._data.train, [self._train_steps.dummy()], step=0, lr=0.0)
        with safe_open(path / WEIGHTS, "pt") as weights, safe_open(path / MOMENTS, "pt") as moments:
            self._engine.restore(
                weights.get_tensor, moments.get_tensor, saved.updates, saved.loss_scaler
            )

    def _remaining_steps(self) -> Iterator[Step]:
        while not self._state.finished:
            epoch, done = divmod(self._state.step, self._train_steps.steps_per_epoch)
            for step in self._train_steps.build_iter(epoch + 1, start_step=done):
                yield step
                if self._state.finished:
                    return

    def _take_step(self, step: Step, monitor: Monitor, stop: StopRequest) -> tuple[bool, bool]:
        """Returns whether any rank was asked to stop, and whether a timed save is due."""
        state, settings = self._state, self._config.train
        began = time.perf_counter()
        state.step += 1
        lr = optimization.learning_rate(settings, state.step, self._last_step)
        update = self._stepper.train(self._data.train, step.micro_batches, state.step, lr)
        overdue = 0 < settings.save_every_minutes * 60 <= time.monotonic() - self._saved_at
        sums, (stopping, overdue) = self._share(step, update.sums, [stop.requested, overdue])

        unlogged = statistics.stored_sums(state.unlogged_sums)
        if update.gradient_norm is None:
            self._note_skipped(step, update)
        else:
            state.updates, state.skipped_in_a_row = state.updates + 1, 0
            unlogged += sums
        monitor.count_step(sums[:, statistics.POSITIONS].sum().item(), time.perf_counter() - began)
        if state.step % settings.log_every == 0 or state.step == self._last_step:
            monitor.log_train(
                {"step": state.step, "split": "train"}
                | statistics.summarise(self._data.train, unlogged, self._auxiliary_loss)
                | {
                    "epoch": (state.step - 1) // self._train_steps.steps_per_epoch + 1,
                    "lr": lr,
                    "grad_norm": math.nan if update.gradient_norm is None else update.gradient_norm,
                    "skipped_steps": state.step - state.updates,
                }
            )
            unlogged.zero_()
        state.unlogged_sums = unlogged.tolist()
        return stopping, overdue

    def _share(self, step: Step, sums: Tensor, flags: list[bool]) -> tuple[Tensor, list[bool]]:
        """All ranks' sums, and which flags any rank raised. Stops all if one could not read."""
        unreadable = [item for batch in step.micro_batches for item in batch.unreadable]
        message = torch.cat([sums.flatten(), torch.tensor([bool(unreadable), *flags])])
        total, raised = self._ranks.sum(message).split([sums.numel(), len(flags) + 1])
        if raised[0]:
            first = min(item for items in self._ranks.gather(unreadable) for item in items)
            raise UserError(
                f"the tokens of {first.id} in {first.file} cannot be read: {first.reason}"
            )
        return total.view_as(sums), (raised[1:] > 0).tolist()

    def _note_skipped(self, step: Step, update: Update) -> None:
        state = self._state
        suspects, everyone = zip(*self._ranks.gather((update.suspects, step.ids)), strict=True)
        ids = sorted(set().union(*(suspects if any(suspects) else everyone)))
        shown = " ".join(ids[:100]) + (f" and {len(ids) - 100} more" if len(ids) > 100 else "")
        if self._ranks.is_rank_0:
            logger.warning(
                f"step {state.step} skipped: its loss or gradient is not finite. Examples: {shown}"
            )
        state.skipped_in_a_row += 1
        if state.skipped_in_a_row >= self._config.train.max_skipped_steps:
            raise UserError(
                f"{state.skipped_in_a_row} steps in a row were skipped (train.max_skipped_steps). "
                "Check the examples named above, lower train.lr, or use a wider train.precision."
            )

    def _validate(self, monitor: Monitor) -> bool:
        """Returns whether this step is among the best."""
        state, settings, datasets = self._state, self._config.train, self._data.valid
        if not datasets:  # A pretrained model, scored as it is.
            state.best = [(0.0, state.step)]
            return True
        self._engine.set_training(False)
        total = statistics.no_sums(datasets)
        for step in self._valid_steps.build_iter(1):
            total += self._share(step, self._stepper.evaluate(datasets, step.micro_batches), [])[0]
        self._engine.set_training(True)
        record = {"step": state.step} | statistics.summarise(datasets, total, self._auxiliary_loss)
        monitor.log_valid({"step": state.step, "split": "valid"} | record)

        entry = (statistics.cost(record, settings.best_metric), state.step)
        if math.isfinite(entry[0]) and math.isfinite(record["loss"]):
            improves = not state.best or entry[0] < state.best[0][0]
            # Of equals, the later has trained longer.
            ranked = sorted([*state.best, entry], key=lambda best: (best[0], -best[1]))
            steps = [step for _, step in ranked]
            no_worse = steps.index(0) + 1 if 0 in steps else len(steps)
            state.best = ranked[: min(no_worse, settings.keep_best)]
        else:
            improves = False
            logger.warning(f"validation at step {state.step} is not finite; it cannot be the best.")
        state.validations_since_best = 0 if improves else state.validations_since_best + 1
        if state.validations_since_best == settings.patience:
            logger.info(f"stopping early: no new best in {settings.patience} validation(s).")
            state.finished = True
        return entry in state.best

    def _save(self) -> None:
        state = self._state
        state.loss_scaler = self._engine.loss_scaler_state()
        weights = self._engine.weights()
        moments = self._engine.moments() if state.updates else {}

        def write() -> None:
            self._checkpoints.save(state, weights, moments)
            self._checkpoints.prune(state, self._config.train.keep_last)

        self._ranks.on_leader(write)
        self._saved_at = time.monotonic()
