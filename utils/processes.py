"""Running jobs as child processes that hear the runner's signals and never outlive it."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Sequence

from jobs import RUN_AGAIN, Job

STOP_GRACE_SECONDS = 20
"""How long a node may take to obey SIGTERM after another node has failed."""
POLL_SECONDS = 0.02


class Signals:
    """Collects the signals that ask jobs to stop, for a polling loop to pass on."""

    def __init__(self) -> None:
        self.first: int | None = None
        self._unsent: deque[int] = deque()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, self._note)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it stays ignored.
            signal.signal(signal.SIGHUP, self._note)

    def _note(self, number: int, _frame: object) -> None:
        self.first = self.first or number
        # The terminal that closed is ours. A job has none, and knows SIGTERM as the call to save.
        self._unsent.append(signal.SIGTERM if number == signal.SIGHUP else number)

    def take(self) -> list[int]:
        return [self._unsent.popleft() for _ in range(len(self._unsent))]


def start_guard(*last_act: str) -> subprocess.Popen[bytes]:
    """Start a process that runs `last_act` once its input closes, as it does when we die.

    This is the one way to clean up after SIGKILL. The guard leads a new process group.
    """
    return subprocess.Popen(
        ["/bin/sh", "-c", 'trap "" HUP INT TERM USR1; read -r _; "$@"', "guard", *last_act],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=os.setpgrp,
    )


class _Child:
    """A job in its guard's process group, so that Ctrl-C reaches it once: through the runner."""

    def __init__(self, job: Job, append: bool) -> None:
        self.job = job
        self._process = None
        job.log.parent.mkdir(parents=True, exist_ok=True)
        with job.log.open("ab" if append else "wb") as log:
            self._guard = start_guard("kill", "-KILL", "0")
            try:
                self._process = subprocess.Popen(
                    job.command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env={**os.environ, **job.env},
                    preexec_fn=lambda: os.setpgid(0, self._guard.pid),
                )
            except OSError as error:
                log.write(os.fsencode(f"error: cannot run {job.command[0]}: {error.strerror}\n"))

    def send(self, number: int) -> None:
        if self._process is not None:
            self._process.send_signal(number)

    def poll(self) -> int | None:
        """The exit status as a shell gives it, or None while the job runs."""
        status = 127 if self._process is None else self._process.poll()
        if status is None:
            return None
        self._guard.communicate()  # Ends whatever the job left behind.
        return status if status >= 0 else 128 - status


def supervise(
    jobs: Sequence[Job],
    signals: Signals,
    *,
    at_once: int,
    fail_together: bool = False,
    append: bool = False,
) -> list[tuple[Job, int]]:
    """Run jobs and return their statuses in the order they ended. None starts after a signal."""
    waiting = deque(jobs)
    running: list[_Child] = []
    ended: list[tuple[Job, int]] = []
    kill_time = None
    while True:
        while waiting and len(running) < at_once and signals.first is None:
            running.append(_Child(waiting.popleft(), append))
        if not running:
            return ended
        time.sleep(POLL_SECONDS)
        to_send = signals.take()
        for child in list(running):
            if (status := child.poll()) is None:
                continue
            running.remove(child)
            ended.append((child.job, status))
            if fail_together and status not in (0, RUN_AGAIN) and kill_time is None:
                to_send.append(signal.SIGTERM)
                kill_time = time.monotonic() + STOP_GRACE_SECONDS
        if kill_time is not None and time.monotonic() > kill_time:
            to_send.append(signal.SIGKILL)
        for number in to_send:
            for child in running:
                child.send(number)
