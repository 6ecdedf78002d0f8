"""Who gets a place in the batch, and what a failure costs, with a model written out by hand."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from decoding import Scripted, scripted_output

from speechlm.generate.scheduler import Scheduler


def counting(length):
    """1 2 3 1 2 3 ..., and then the end."""
    return lambda prefix: {len(prefix) % 3 + 1 if len(prefix) < length else Scripted.END: 0.9}


def job(lengths, results, **options):
    results += yield [scripted_output(counting(length), **options) for length in lengths]


def lengths_of(results):
    return [len(found[0].tokens) for found in results]


class Counted(Scripted):
    """`sizes` gets the number of sequences in each step."""

    def __init__(self, sizes, most=1000):
        super().__init__()
        self._sizes, self._most = sizes, most

    def log_probs(self, head, sequences, guidance):
        if len(sequences) > self._most:
            raise torch.OutOfMemoryError("out of memory")
        self._sizes.append(len(sequences))
        return super().log_probs(head, sequences, guidance)


@pytest.fixture
def sizes():
    return []


@pytest.fixture
def scheduler(sizes):
    return Scheduler(lambda: Counted(sizes))


def test_a_slot_that_comes_free_is_taken_at_the_next_step(scheduler, sizes):
    scheduler.submit(job(lengths := [29, *[2] * 10], results := []), batch_size=2)
    scheduler.run()
    assert lengths_of(results) == lengths and sizes == [2] * 30


def test_prompts_gather_for_a_few_steps_while_the_batch_is_over_half_full(scheduler, sizes):
    scheduler.submit(job(lengths := [*[12] * 5, 0, 1, 2, *[3] * 3], results := []), batch_size=8)
    scheduler.run()
    assert lengths_of(results) == lengths and sizes == [8, 7, 6, 5, 5, *[8] * 4, *[5] * 4]


def test_a_long_request_does_not_hold_up_a_short_one(scheduler, sizes):
    long = scheduler.submit(job([9] * 40, []), batch_size=4)
    scheduler.run(lambda: len(sizes) == 3)
    short = scheduler.submit(job([2], results := []), batch_size=4)
    scheduler.run(short.done)
    assert lengths_of(results) == [2] and len(sizes) == 10 + 3 and not long.done()


def test_wide_beams_get_their_turn_and_may_exceed_the_batch(scheduler):
    order = []
    for number, beam_size in enumerate([1, 1, 5, 1, 1]):
        future = scheduler.submit(job([3], [], beam_size=beam_size), batch_size=2)
        future.add_done_callback(lambda _, number=number: order.append(number))
    scheduler.run()
    assert order == [0, 1, 2, 3, 4]


def test_a_cancelled_request_takes_no_further_step(scheduler, sizes):
    running, waiting = (scheduler.submit(job([50] * 2, []), batch_size=2) for _ in range(2))
    scheduler.run(lambda: sizes)
    assert running.cancel() and waiting.cancel()
    scheduler.submit(job([4], results := []), batch_size=2)
    scheduler.run()
    assert lengths_of(results) == [4] and sizes == [2] + [1] * 5 and scheduler.running == 0


def test_a_request_may_be_cancelled_in_its_last_step(scheduler):
    def leaving():
        yield from job([2], [])
        future.cancel()

    future = scheduler.submit(leaving(), batch_size=2)
    scheduler.submit(job([4], results := []), batch_size=2)
    scheduler.run()
    assert future.cancelled() and lengths_of(results) == [4]


def test_when_memory_runs_out_the_batch_shrinks_and_no_answer_changes(sizes):
    scheduler = Scheduler(lambda: Counted(sizes, most=3))
    scheduler.submit(job(lengths := list(range(12)), results := []), batch_size=64)
    too_wide = scheduler.submit(job([3], [], beam_size=4), batch_size=64)
    scheduler.run()
    assert lengths_of(results) == lengths and max(sizes) > 1
    assert isinstance(too_wide.exception(0), torch.OutOfMemoryError)


def test_an_error_costs_only_the_request_that_causes_it(scheduler):
    def broken_model():
        yield [scripted_output(lambda prefix: {1: 0.9 / (3 - len(prefix)) * (3 - len(prefix))})]

    def broken_job():
        yield from job([1], [])
        raise KeyError("late")

    results = []
    jobs = [job([6, 7], results), broken_model(), broken_job(), job([8], results)]
    futures = [scheduler.submit(one, batch_size=8) for one in jobs]
    scheduler.run()
    kinds = [type(future.exception(0)).__name__ for future in futures]
    assert kinds == ["NoneType", "ZeroDivisionError", "KeyError", "NoneType"]
    assert sorted(lengths_of(results)) == [6, 7, 8]


def test_an_interrupted_step_is_taken_again(scheduler):
    interruptions = [KeyboardInterrupt()]

    def rule(prefix):
        if len(prefix) == 2 and interruptions:
            raise interruptions.pop()
        return counting(5)(prefix)

    def interrupted(results):
        results += yield [scripted_output(rule)]

    scheduler.submit(interrupted(results := []), batch_size=8)
    with pytest.raises(KeyboardInterrupt):
        scheduler.run()
    scheduler.run()
    assert lengths_of(results) == [5]


def test_threads_share_the_batch_and_each_gets_its_own_answer(scheduler, sizes):
    together = threading.Barrier(8)

    def ask(length):
        future = scheduler.submit(job([length], results := []), batch_size=8)
        together.wait(30)
        scheduler.run(future.done)
        return lengths_of(results)[0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(20, 28), timeout=60)) == list(range(20, 28))
    assert len(sizes) == 28


@pytest.mark.parametrize("beam_size", [1, 3])
def test_tokens_come_as_they_are_certain(scheduler, beam_size):
    seen = []
    output = scripted_output(counting(7), beam_size=beam_size)
    output.on_tokens = lambda tokens, is_whole: seen.append((tokens[:, 0].tolist(), is_whole))
    scheduler.submit((yielded for yielded in [[output]]), batch_size=8)
    scheduler.run()
    *early, (whole, is_whole) = seen
    assert whole == [1, 2, 3, 1, 2, 3, 1] and is_whole
    assert all(tokens == whole[: len(tokens)] and not ended for tokens, ended in early)
    assert (np.diff([len(tokens) for tokens, _ in seen]) >= 0).all()
    assert beam_size > 1 or [len(tokens) for tokens, _ in early] == list(range(1, 8))
