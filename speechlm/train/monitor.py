"""The lines of the log: statistics, speed, memory and the time that is left."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from speechlm.progress import time_left
from speechlm.train.contract import Criterion
from speechlm.train.deepspeed.accelerator import peak_memory_bytes
from speechlm.train.loggers import Loggers, Record

logger = logging.getLogger(__name__)

Item = TypeVar("Item")


class Monitor:
    """Speed and memory are those seen by rank 0, which alone has `loggers`."""

    def __init__(
        self, loggers: Loggers | None, first_step: int, last_step: int, criterion: Criterion
    ) -> None:
        self._loggers, self._first_step, self._last_step = loggers, first_step, last_step
        self._unit, self._peak_speed = criterion.unit, criterion.peak_speed
        self._start = time.perf_counter()
        self._busy_seconds = self._wait_seconds = self._size = 0.0

    def timed(self, steps: Iterable[Item]) -> Iterator[Item]:
        """Pass the loader's steps on, noting how long each took to come."""
        if self._loggers is not None:
            logger.info(f"{peak_memory_bytes() / 2**20:.0f} MB of memory before the first step")
        asked = time.perf_counter()
        for step in steps:
            self._wait_seconds += time.perf_counter() - asked
            yield step
            asked = time.perf_counter()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around queueing a step, and around waiting for the device to get through them."""
        began = time.perf_counter()
        yield
        self._busy_seconds += time.perf_counter() - began

    def count(self, size: float) -> None:
        self._size += size

    def log_train(self, record: Record) -> None:
        seconds = self._busy_seconds + self._wait_seconds
        speed = round(self._size / seconds, 1)
        record = record | {
            f"{self._unit}_per_second": speed,
            "data_wait_share": round(self._wait_seconds / seconds, 4),
            "peak_memory_mb": round(peak_memory_bytes() / 2**20),
        }
        mfu = ""
        if self._peak_speed:
            record["mfu"] = speed / self._peak_speed
            mfu = f"MFU {record['mfu']:.0%}  "
        self._busy_seconds = self._wait_seconds = self._size = 0.0
        step, elapsed = record["step"], time.perf_counter() - self._start
        self._write(
            record,
            f"step {step}/{self._last_step}",
            f"lr {record['lr']:.1e}  grad {record['grad_norm']:.2f}  "
            f"{speed:.0f} {self._unit}/s  {mfu}wait {record['data_wait_share']:.0%}  "
            f"{record['peak_memory_mb']} MB  "
            + time_left(elapsed, step - self._first_step, max(0, self._last_step - step)),
        )

    def log_valid(self, record: Record, further: dict[str, float]) -> None:
        shown = "".join(f"{name} {value:.4g}  " for name, value in further.items())
        tail = f"{shown}{record['examples']} examples"
        self._write(record | further, f"valid {record['step']}", tail)

    def withdraw(self, step: int, split: str) -> None:
        if self._loggers is not None:
            self._loggers.withdraw(step, split)

    def _write(self, record: Record, head: str, tail: str) -> None:
        if self._loggers is None:
            return
        self._loggers.write(record)
        names = [key.removesuffix("/perplexity") for key in record if key.endswith("/perplexity")]
        accuracy = f"accuracy {record['accuracy']:.1%}  " if "accuracy" in record else ""
        line = f"{head}  loss {record['loss']:.4f}  {accuracy}{tail}"
        if len(names) > 1:
            line += "\n    " + "  ".join(
                f"{name} {record[f'{name}/loss']:.3f} ({record[f'{name}/accuracy']:.1%})"
                for name in names
            )
        logger.info(line)

    def close(self) -> None:
        if self._loggers is not None:
            self._loggers.close()
