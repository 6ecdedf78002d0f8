"""Progress with a time estimate: a bar on a terminal, an occasional line in a log."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

logger = logging.getLogger(__name__)

LINE_EVERY_SECONDS = 10
Item = TypeVar("Item")


class Progress:
    """Use as a context manager. Work that ends within a second or two prints nothing."""

    def __init__(self, label: str, total: int, unit: str, done: int = 0) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._first = self.done = done
        self._start = self._last_line = time.monotonic()
        self._bar = None
        if sys.stderr.isatty():
            self._bar = tqdm(desc=label, total=total, initial=done, unit=f" {unit}", delay=1)

    def advance(self, count: int = 1) -> None:
        self.done += count
        now = time.monotonic()
        if self._bar is not None:
            self._bar.update(count)
        elif count and now - self._last_line >= LINE_EVERY_SECONDS:
            self._last_line = now
            logger.info(
                f"{self._label}: {self.done}/{self._total} {self._unit}, "
                f"{time_left(now - self._start, self.done - self._first, self._total - self.done)}"
            )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


def counted(items: Iterable[Item], label: str, total: int, unit: str) -> Iterator[Item]:
    """The items, each as one unit of progress."""
    with Progress(label, total, unit) as progress:
        for item in items:
            progress.advance()
            yield item


def time_left(elapsed_seconds: float, done: int, remaining: int) -> str:
    return f"ETA {tqdm.format_interval(elapsed_seconds * remaining / max(done, 1))}"
