"""Where statistics go. metrics.jsonl has them all, so training outlasts the other loggers."""

import json
import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from speechlm.config import Config, TrainConfig, to_plain
from speechlm.config.train import before_extension
from speechlm.errors import UserError
from speechlm.extras import needs_extra
from speechlm.storage import digest, write_text

logger = logging.getLogger(__name__)

Record = dict[str, Any]


def _keep_only(path: Path, is_kept: Callable[[Record], bool]) -> None:
    """A last line that a kill has cut short goes too."""
    kept = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            if is_kept(json.loads(line)):
                kept.append(line.decode() + "\n")
    write_text(path, "".join(kept))


class TensorBoard:
    def __init__(self, directory: Path, resumed_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(directory / "tensorboard", purge_step=resumed_step + 1)

    def write(self, scalars: dict[str, float], step: int) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class Wandb:
    def __init__(self, directory: Path, config: TrainConfig, experiment: Config | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with needs_extra("wandb"):
            import wandb
        begun = experiment
        if experiment and config.extensions:  # It stays the same run.
            begun = replace(experiment, train=before_extension(config, 0))
        self._run = wandb.init(
            mode=config.wandb_mode,
            project=config.wandb_project,
            name=config.wandb_name or directory.name,
            tags=config.wandb_tags,
            dir=directory,
            config=to_plain(experiment or config),
            id=digest([str(directory.resolve()), begun and begun.identity()]),
            resume="allow" if config.wandb_mode == "online" else None,
        )

    def write(self, scalars: dict[str, float], step: int) -> None:
        self._run.log(scalars, step=step)

    def close(self) -> None:
        self._run.finish()


class Loggers:
    def __init__(
        self,
        directory: Path,
        config: TrainConfig,
        resumed_step: int,
        experiment: Config | None = None,
    ) -> None:
        self._path = directory / "metrics.jsonl"
        # Lines past the checkpoint are about to be written again.
        _keep_only(self._path, lambda record: record["step"] <= resumed_step)
        self._others: dict[str, TensorBoard | Wandb] = {}
        if config.tensorboard:
            with self._dropping("TensorBoard"):
                self._others["TensorBoard"] = TensorBoard(directory, resumed_step)
        if config.wandb_mode != "disabled":
            with self._dropping("Wandb"):
                self._others["Wandb"] = Wandb(directory, config, experiment)

    def write(self, record: Record) -> None:
        strict = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in record.items()
        }
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(strict, ensure_ascii=False) + "\n")
        figures = {key: value for key, value in record.items() if key not in ("step", "split")}
        scalars = {f"{record['split']}/{key}": value for key, value in figures.items()}
        for name, other in list(self._others.items()):
            with self._dropping(name):
                other.write(scalars, record["step"])

    def withdraw(self, step: int, split: str) -> None:
        """From metrics.jsonl alone, since the others cannot."""
        _keep_only(self._path, lambda record: (record["step"], record["split"]) != (step, split))

    def close(self) -> None:
        for name, other in list(self._others.items()):
            with self._dropping(name):
                other.close()

    @contextmanager
    def _dropping(self, name: str) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            self._others.pop(name, None)
            logger.warning(f"the {name} logger failed ({error}); training goes on without it.")
