import threading

import pytest

from speechlm.prefetch import prefetch


def test_items_come_in_order_and_an_error_in_its_place():
    def items():
        yield from range(20)
        raise ValueError("the 21st")

    seen = []
    with pytest.raises(ValueError, match="the 21st"):
        for item in prefetch(items(), 4):
            seen.append(item)
    assert seen == list(range(20))


def test_it_reads_ahead_by_no_more_than_it_is_told():
    read = threading.Semaphore(0)
    items = prefetch((read.release() or number for number in range(100)), 3)
    assert next(items) == 0
    assert all(read.acquire(timeout=60) for _ in range(4)) and not read.acquire(timeout=0.05)
