"""Reading the next items in a thread while the caller works on this one."""

from collections import deque
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from typing import TypeVar

Item = TypeVar("Item")


def prefetch(items: Iterator[Item], ahead: int) -> Iterator[Item]:
    """An error is raised where its item would have come. No item may be None."""
    # Unlike an executor, this pool lets a stopped job exit while a read hangs.
    with ThreadPool(1) as thread:
        begun = deque(thread.apply_async(next, (items, None)) for _ in range(ahead))
        while (item := begun.popleft().get()) is not None:
            begun.append(thread.apply_async(next, (items, None)))
            yield item
