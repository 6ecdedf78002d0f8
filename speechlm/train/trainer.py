"""The training loop: when to log, validate, save and stop."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from speechlm.config import Config, TrainConfig, from_plain, to_plain
from speechlm.data.iter_factory import ShardedIterFactory
from speechlm.devices import if_out_of_memory
from speechlm.errors import UserError
from speechlm.nn.network import Network
from speechlm.signals import StopRequest
from speechlm.train import optimization, validation
from speechlm.train.checkpoints import MOMENTS, WEIGHTS, Checkpoints, Ranking, TrainState
from speechlm.train.contract import Criterion, IterFactory
from speechlm.train.deepspeed.accelerator import seed_torch
from speechlm.train.deepspeed.engine import Engine
from speechlm.train.deepspeed.pipeline import Pipeline
from speechlm.train.feed import Feed, Step
from speechlm.train.loggers import Loggers, Record
from speechlm.train.model_loss import ModelLoss
from speechlm.train.monitor import Monitor
from speechlm.train.ranks import current_ranks
from speechlm.train.saving import Saver
from speechlm.train.schedule import Schedule
from speechlm.train.stepper import STATE_DOES_NOT_FIT, Result, Stepper

logger = logging.getLogger(__name__)


class DeepSpeedTrainer:
    """Every rank holds the same state and takes the same decisions."""

    def __init__(
        self,
        model: nn.Module,
        train: IterFactory,
        valid: IterFactory | None = None,
        *,
        config: TrainConfig,
        directory: str | Path,
        seed: int = 0,
        evaluate: Callable[[dict[str, Tensor]], dict[str, float]] | None = None,
        higher_is_better: bool | None = None,
        criteria: tuple[Criterion, Criterion] | None = None,
        frozen_digest: str | None = None,
        experiment: Config | None = None,
    ) -> None:
        """Takes up the newest checkpoint in `directory`, if there is one.

        Args:
            model: A `contract.Model`, unless `criteria` compute its loss.
            seed: Of torch's generators, which are seeded anew for each epoch and step.
            evaluate: Rank 0 calls it in each validation, with a copy of the weights that a
                checkpoint holds. The figures that it returns join those of the validation.
            higher_is_better: Of `config.best_metric`. Unset: if it ends in `accuracy` or `step`.
            criteria: For training and for validation.
            frozen_digest: Identifies frozen weights that are kept elsewhere. Given it,
                checkpoints hold only what trains.
            experiment: The whole config, for wandb to record.
        """
        config = from_plain(TrainConfig, to_plain(config))  # Checks one that a program has made.
        if config.precision == "auto":  # A program's own model may not work in bf16.
            config = replace(config, precision="fp32")
        self._config, self._directory, self._seed = config, Path(directory), seed
        self._evaluate, self._experiment = evaluate, experiment
        self._higher_is_better = higher_is_better
        self._ranks = ranks = current_ranks()
        both: tuple[Criterion, Criterion] = criteria or (ModelLoss(config), ModelLoss(config))
        self._train_criterion, self._valid_criterion = both
        self._train = Feed(train, "training", ranks, seed)
        self._valid = None if valid is None else Feed(valid, "validation", ranks, seed)
        self._check_validation()
        self._schedule = Schedule(config, self._epoch_length())

        self._checkpoints = Checkpoints(self._directory / "checkpoints")
        self._saver = Saver(self._checkpoints, config.keep_last)
        saved = ranks.on_leader(self._checkpoints.latest)
        self._is_fresh = saved is None
        self._state = saved or TrainState(frozen_digest=frozen_digest or "")
        self._state.precision = config.precision
        self._unlogged = self._train_criterion.no_sums()
        self._announce(model)
        if criteria is None:
            model.float()  # The master weights. DeepSpeed casts them to the precision.
            for parameter in model.parameters() if ranks.count > 1 else ():
                parameter.data.copy_(ranks.broadcast(parameter.data.cpu(), 0))
        with if_out_of_memory(STATE_DOES_NOT_FIT):
            self._engine = self._build_engine(model, train, saves_frozen=frozen_digest is None)
        self._stepper = Stepper(self._engine, ranks)
        if saved is not None:
            self._resume(saved)
        self._saved_at = time.monotonic()

    def run(self) -> TrainState:
        """Train to the end, or until a signal asks for a stop."""
        state, config = self._state, self._config
        with closing(self._open_monitor()) as monitor, StopRequest() as stop, self._saver:
            self._train.flags = lambda: (stop.requested, self._is_save_overdue())
            steps = monitor.timed(self._remaining_steps())
            step, stopping = next(steps, None), False
            if state.finished and step is not None:
                self._reopen(monitor)
            state.finished = step is None or validation.is_out_of_patience(state, config)
            if self._is_fresh and (state.finished or config.keep_start != "never"):
                if config.keep_start == "never":
                    state.before_end = Ranking([], 0)
                self._validate(monitor)
                self._save()
            while step is not None and not (state.finished or stopping):
                progress = self._take_step(step, monitor)
                step = next(steps, None)
                state.finished = step is None
                stopping, overdue = (False, False) if step is None else step.flags
                logs = state.step % config.log_every == 0
                validates = self._schedule.validates(state.step)
                saves = stopping or overdue or state.step % config.save_every == 0
                # Otherwise the host runs ahead. fp16's loss scale follows from the last step.
                if logs or validates or saves or state.finished or config.precision == "fp16":
                    progress |= self._settle(monitor)
                if logs or state.finished:
                    self._log(progress, monitor)
                if logs:  # Not for the end alone: a longer run's next line covers these steps too.
                    self._unlogged.zero_()
                if state.finished and not validates and self._valid is not None:
                    state.before_end = Ranking(state.best, state.validations_since_best)
                is_best = (validates or state.finished) and self._validate(monitor)
                if saves or is_best or state.finished:
                    self._save()
        return state

    def _check_validation(self) -> None:
        """Now, and not after many steps."""
        if self._valid is None:
            if self._evaluate is not None:
                raise UserError("`evaluate` is part of a validation; give a validation factory.")
            return
        if not self._valid.steps_per_epoch:
            next(self._valid.epoch(1))
        if self._evaluate is None:
            figures = self._valid_criterion.summarise(self._valid_criterion.no_sums() + 1)
            validation.check_best_metric(self._config.best_metric, ["step", *figures])

    def _epoch_length(self) -> int:
        """For the schedule. A factory that tells none is expected to keep that of epoch 1."""
        config = self._config
        if length := self._train.steps_per_epoch:
            return length
        if not (optimization.last_epoch(config) or config.extensions):
            return 0  # No limit asks for it.
        return sum(1 for _ in itertools.islice(self._train.epoch(1), config.max_steps))

    def _reopen(self, monitor: Monitor) -> None:
        """Takes back what only the end brought about, to go on as a longer run would."""
        state = self._state
        if self._unlogged.any():
            monitor.withdraw(state.step, "train")
        if state.step and self._schedule.validates(state.step):
            state.before_end = None
        elif state.before_end is not None:
            logger.info(f"step {state.step} was validated only as the last, and no longer counts")
            monitor.withdraw(state.step, "valid")
        state.reopen()

    def _announce(self, model: nn.Module) -> None:
        config, length = self._config, self._train.steps_per_epoch
        parameters = sum(p.numel() for p in model.parameters())
        trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
        if not trainable:
            raise UserError("the model has no parameter that requires a gradient.")
        share = "" if trainable == parameters else f", {trainable:,} train"
        epoch = "" if length is None else f", {length} an epoch"
        stages = f" in {config.pipeline_stages} stages" if config.pipeline_stages > 1 else ""
        logger.info(
            f"{parameters:,} parameters{share}; {self._schedule.last_step} steps{epoch}; "
            f"{self._ranks.count} rank(s){stages}, ZeRO-{config.zero_stage}, {config.precision}"
        )

    def _build_engine(self, model: nn.Module, train: IterFactory, saves_frozen: bool) -> Engine:
        weights = None if self._is_fresh else self._checkpoints.path(self._state.step) / WEIGHTS
        if self._config.pipeline_stages == 1:
            return Engine(model, self._config, self._ranks, saves_frozen, weights)
        assert isinstance(model, Network) and isinstance(train, ShardedIterFactory)
        return Pipeline(
            model, self._config, self._ranks, saves_frozen, weights, train.dummy().packed
        )

    def _resume(self, saved: TrainState) -> None:
        path = self._checkpoints.path(saved.step)
        logger.info(f"resuming from {path}")
        if saved.step == self._schedule.extended_at:
            logger.info(self._schedule.describe_extension())
        self._engine.restore(path / MOMENTS, saved.updates, saved.loss_scaler)
        sums = torch.tensor(saved.unlogged_sums, dtype=torch.float64)
        # An earlier release kept fewer columns.
        self._unlogged[:, : sums.shape[-1]] = sums

    def _open_monitor(self) -> Monitor:
        loggers = None
        if self._ranks.is_rank_0:
            logged_step = -1 if self._is_fresh else self._state.step
            loggers = Loggers(self._directory, self._config, logged_step, self._experiment)
        return Monitor(loggers, self._state.step, self._schedule.last_step, self._train_criterion)

    def _remaining_steps(self) -> Iterator[Step]:
        state, limit = self._state, self._config.max_steps
        steps = self._train.after(state.step, state.position, optimization.last_epoch(self._config))
        return itertools.islice(steps, None if limit is None else max(0, limit - state.step))

    def _take_step(self, step: Step, monitor: Monitor) -> Record:
        """Queues it on the device. Returns what the log tells of this very step."""
        state = self._state
        state.step += 1
        state.position = None if self._train.can_seek else step.position
        lr = self._schedule.rate(state.step)
        with monitor.working():
            seed_torch(self._seed, state.step, self._ranks.rank + 1)
            self._stepper.train(self._train_criterion, step, lr)
        return {"epoch": step.position.epoch, "lr": lr}

    def _settle(self, monitor: Monitor) -> Record:
        """Waits for the queued steps, and enters them in the state."""
        state = self._state
        with monitor.working():
            results = self._stepper.results()
            rows = [[*one.tally.sums.flatten().tolist(), one.tally.size] for one in results]
            totals = self._ranks.sum(torch.tensor(rows, dtype=torch.float64))
        monitor.count(totals[:, -1].sum().item())
        numbers = itertools.count(state.step - len(results) + 1)
        for number, result, sums in zip(numbers, results, totals[:, :-1], strict=False):
            self._engine.settle(applied=math.isfinite(result.norm))
            if math.isfinite(result.norm):
                state.updates, state.skipped_in_a_row = state.updates + 1, 0
                self._unlogged += sums.view_as(self._unlogged)
            else:
                self._note_skipped(number, result)
        return {"grad_norm": results[-1].norm, "skipped_steps": state.step - state.updates}

    def _note_skipped(self, number: int, result: Result) -> None:
        state, mine = self._state, (result.tally.suspects, result.ids)
        suspects, everyone = zip(*self._ranks.gather(mine), strict=True)
        ids = sorted(set().union(*(suspects if any(suspects) else everyone)))
        shown = " ".join(ids[:100]) + (f" and {len(ids) - 100} more" if len(ids) > 100 else "")
        if self._ranks.is_rank_0:
            logger.warning(
                f"step {number} skipped: its loss or gradient is not finite. Examples: {shown}"
            )
        state.skipped_in_a_row += 1
        if state.skipped_in_a_row >= self._config.max_skipped_steps:
            raise UserError(
                f"{state.skipped_in_a_row} steps in a row were skipped (train.max_skipped_steps). "
                "Check the examples named above, lower train.lr, or use a wider train.precision."
            )

    def _log(self, progress: Record, monitor: Monitor) -> None:
        figures = self._train_criterion.summarise(self._unlogged)
        monitor.log_train({"step": self._state.step, "split": "train"} | figures | progress)

    def _validate(self, monitor: Monitor) -> bool:
        """Returns whether this step is among the best."""
        state, config, criterion = self._state, self._config, self._valid_criterion
        if self._valid is None:
            state.best = [(0.0, state.step)]
            return True
        self._engine.set_training(False)
        for step in self._valid.epoch(1):
            self._stepper.evaluate(criterion, step)
        sums = [result.tally.sums for result in self._stepper.results()]
        total = self._ranks.sum(torch.stack(sums).sum(dim=0))
        self._engine.set_training(True)
        record = {"step": state.step} | criterion.summarise(total)
        further = {}
        if evaluate := self._evaluate:
            weights = self._engine.weights()
            found = self._ranks.on_leader(lambda: evaluate(weights))
            further = {name: float(value) for name, value in found.items()}
            validation.check_best_metric(config.best_metric, record | further)
        monitor.log_valid({"step": state.step, "split": "valid"} | record, further)
        is_best = validation.rank_validation(
            state, record | further, config, self._higher_is_better
        )
        if validation.is_out_of_patience(state, config):
            logger.info(f"stopping early: no new best in {config.patience} validation(s).")
            state.finished = True
        return is_best

    def _is_save_overdue(self) -> bool:
        if self._saver.has_failed:  # The next save then stops all ranks.
            return True
        return 0 < self._config.save_every_minutes * 60 <= time.monotonic() - self._saved_at

    def _save(self) -> None:
        state = self._state
        state.unlogged_sums = self._unlogged.tolist()
        state.loss_scaler = self._engine.loss_scaler_state()
        self._saver.save(state, self._engine)
        self._is_fresh, self._saved_at = False, time.monotonic()
