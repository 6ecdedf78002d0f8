"""Where statistics go. metrics.jsonl has them all, so training outlasts the other loggers."""

import json
import logging
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from speechlm.config import Config, to_plain
from speechlm.errors import UserError
from speechlm.extras import needs_extra
from speechlm.storage import digest, write_text

logger = logging.getLogger(__name__)

Record = dict[str, Any]


class Sink(Protocol):
    def write(self, record: Record) -> None: ...

    def close(self) -> None: ...


def _scalars(record: Record) -> dict[str, float]:
    figures = {key: value for key, value in record.items() if key not in ("step", "split")}
    return {f"{record['split']}/{key}": value for key, value in figures.items()}


class MetricsFile:
    def __init__(self, experiment: Path, config: Config, resumed_step: int) -> None:
        self._path = experiment / "metrics.jsonl"
        # Lines past the checkpoint are about to be written again, and the last may be cut short.
        kept = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            try:
                if json.loads(line)["step"] <= resumed_step:
                    kept.append(line.decode() + "\n")
            except ValueError:
                continue
        write_text(self._path, "".join(kept))

    def write(self, record: Record) -> None:
        strict = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in record.items()
        }
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(strict, ensure_ascii=False) + "\n")


class TensorBoard:
    def __init__(self, experiment: Path, config: Config, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(experiment / "tensorboard", purge_step=resumed_step + 1)

    def write(self, record: Record) -> None:
        for name, value in _scalars(record).items():
            self._writer.add_scalar(name, value, record["step"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class Wandb:
    def __init__(self, experiment: Path, config: Config, resumed_step: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with needs_extra("wandb"):
            import wandb
        self._run = wandb.init(
            mode=config.train.wandb_mode,
            project=config.train.wandb_project,
            name=config.train.wandb_name or experiment.name,
            tags=config.train.wandb_tags,
            dir=experiment,
            config=to_plain(config),
            id=digest([str(experiment.resolve()), config.identity()]),
            resume="allow" if config.train.wandb_mode == "online" else None,
        )

    def write(self, record: Record) -> None:
        self._run.log(_scalars(record), step=record["step"])

    def close(self) -> None:
        self._run.finish()


class Loggers:
    def __init__(self, experiment: Path, config: Config, resumed_step: int) -> None:
        self._file = MetricsFile(experiment, config, resumed_step)
        kinds: list[Callable[[Path, Config, int], Sink]] = []
        kinds += [TensorBoard] if config.train.tensorboard else []
        kinds += [Wandb] if config.train.wandb_mode != "disabled" else []
        self._sinks: list[Sink] = []
        for kind in kinds:
            try:
                self._sinks.append(kind(experiment, config, resumed_step))
            except UserError:
                raise
            except Exception as error:
                _warn(kind.__name__, error)

    def write(self, record: Record) -> None:
        self._file.write(record)
        self._each(lambda sink: sink.write(record))

    def close(self) -> None:
        self._each(lambda sink: sink.close())

    def _each(self, action: Callable[[Sink], None]) -> None:
        for sink in list(self._sinks):
            try:
                action(sink)
            except Exception as error:
                self._sinks.remove(sink)
                _warn(type(sink).__name__, error)


def _warn(name: str, error: Exception) -> None:
    logger.warning(f"the {name} logger failed ({error}); training goes on without it.")
