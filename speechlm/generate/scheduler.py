"""Continuous batching: outputs join the batch as others leave it, whoever asked for them."""

import math
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial

import torch

from speechlm.generate.batch import Batch
from speechlm.generate.hypothesis import Hypothesis
from speechlm.generate.output import Job, Output, Predictor
from speechlm.threads import fit_threads

# Prompts cost less together, so those that would join a batch over half full gather this long.
GATHERING_STEPS = 4


class _Ticket:
    """A job, with the outputs that it waits for."""

    def __init__(self, job: Job, batch_size: int) -> None:
        self.job, self.batch_size = job, batch_size
        self.future: Future[None] = Future()
        self.outputs: Sequence[Output] = ()
        self.found: dict[Output, list[Hypothesis]] = {}
        self.waiting: deque[Output] = deque()

    def resume(self, go_on: Callable[[], Sequence[Output]]) -> None:
        self.outputs, self.found, self.waiting = (), {}, deque()
        try:
            while not (outputs := go_on()):
                go_on = partial(self.job.send, [])
        except BaseException as stop:  # Whoever waits for the job gets it.
            if not self.future.set_running_or_notify_cancel():
                return
            if isinstance(stop, StopIteration):
                self.future.set_result(None)
            else:
                self.future.set_exception(stop)
        else:
            self.outputs, self.waiting = outputs, deque(outputs)


class Scheduler:
    """Any thread may submit. It has none of its own: one of those that wait takes the steps."""

    def __init__(self, new_predictor: Callable[[], Predictor]) -> None:
        self._new_predictor = new_predictor
        self._batch = Batch(new_predictor())
        self._queue: deque[_Ticket] = deque()
        self._running: dict[Output, _Ticket] = {}
        self._most_outputs, self._steps_to_gather = math.inf, 0
        self._turn, self._is_stepping = threading.Condition(), False

    @property
    def running(self) -> int:
        """The number of outputs in the batch."""
        return len(self._running)

    def submit(self, job: Job, batch_size: int) -> "Future[None]":
        """The job's first part runs at once. Cancelling the future frees its slots."""
        ticket = _Ticket(job, batch_size)
        ticket.resume(job.__next__)
        if ticket.waiting:
            self._queue.append(ticket)
        return ticket.future

    def run(self, until: Callable[[], object] | None = None) -> None:
        """Take steps, or watch another thread take them, until that is true or no work is left."""
        while True:
            with self._turn:
                while not (is_over := until and until()) and self._is_stepping:
                    self._turn.wait()
                if is_over or not (self._queue or self._running):
                    return
                self._is_stepping = True
            try:
                self._step()
            finally:
                with self._turn:
                    self._is_stepping = False
                    self._turn.notify_all()

    @torch.inference_mode()
    def _step(self) -> None:
        fit_threads()
        for output, ticket in list(self._running.items()):
            if ticket.future.done():
                self._batch.drop(output)
                del self._running[output]
        try:
            new = self._admit()
            ended = (new and self._batch.add(new)) or self._batch.step()
        except BaseException as error:
            self._start_over(error)
            if not isinstance(error, Exception):
                raise
        else:
            self._deliver(ended)
        if not self._running and not self._queue:
            self._most_outputs = math.inf

    def _admit(self) -> list[Output]:
        """Jobs take turns, an output each, so that a long recording does not hold up the rest."""
        predictor, new, size = self._batch.predictor, [], 0
        rows = sum(output.search.beam_size for output in self._running)
        self._steps_to_gather -= 1
        if self._steps_to_gather >= 0 and self._queue and 2 * rows > self._queue[0].batch_size:
            return []
        while self._queue and size < predictor.prefill_size:
            if (ticket := self._queue[0]).future.done():
                self._queue.popleft()
                continue
            output = ticket.waiting[0]
            rows, outputs = rows + output.search.beam_size, [*self._running, output]
            is_full = rows > ticket.batch_size and predictor.slots(outputs) > ticket.batch_size
            is_full |= len(self._running) >= self._most_outputs
            if self._running and (is_full or not predictor.fits(outputs)):
                break
            new.append(ticket.waiting.popleft())
            self._running[output] = self._queue.popleft()
            size += output.size * len(output.prompts)
            if ticket.waiting:
                self._queue.append(ticket)
        if new and size < predictor.prefill_size:
            self._steps_to_gather = GATHERING_STEPS
        return new

    def _deliver(self, ended: Mapping[Output, list[Hypothesis]]) -> None:
        for output, hypotheses in ended.items():
            ticket = self._running.pop(output)
            ticket.found[output] = hypotheses
            if len(ticket.found) == len(ticket.outputs):
                ticket.resume(
                    partial(ticket.job.send, [ticket.found[one] for one in ticket.outputs])
                )
                if ticket.waiting:
                    self._queue.appendleft(ticket)

    def _start_over(self, error: BaseException) -> None:
        """With half the batch, as when memory ran out. Only an output that fails alone is lost."""
        running, self._running = self._running, {}
        self._batch = Batch(self._new_predictor())
        if len(running) == 1 and isinstance(error, Exception):
            [ticket] = running.values()
            self._most_outputs = math.inf
            return ticket.resume(partial(ticket.job.throw, error))
        self._most_outputs = max(1, len(running) // 2)
        for output, ticket in reversed(running.items()):
            if not ticket.waiting:
                self._queue.appendleft(ticket)
            ticket.waiting.appendleft(output)
