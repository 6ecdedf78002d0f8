"""Stopping a chain of processes, politely or not."""

import ctypes
import errno
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

STOP_SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it stays ignored.
    STOP_SIGNALS.append(signal.SIGHUP)
# EX_TEMPFAIL: the run was stopped, and the same command continues it.
EXIT_STOPPED = 75

_PR_SET_PDEATHSIG = 1


class StopRequest:
    """Inside this context a stop signal is only noted, and passed to `forward`."""

    def __init__(self, forward: Callable[[int], None] = lambda _: None) -> None:
        self.requested = False
        self._forward = forward

    def __enter__(self) -> "StopRequest":
        self._previous = [signal.signal(number, self._handle) for number in STOP_SIGNALS]
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in zip(STOP_SIGNALS, self._previous, strict=True):
            # Signals come in pairs, from a terminal or scheduler and from the parent.
            signal.signal(number, signal.SIG_IGN if self.requested else handler)

    def _handle(self, number: int, _: Any) -> None:
        self.requested = True
        self._forward(number)


def flush_output() -> None:
    """Drops what is bound for a closed terminal or pipe. Python would exit with 120 over it."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            stream.flush()


def die_with_parent() -> None:
    """torchrun's ranks have their own session, so killing a run would leave them training."""
    if sys.platform == "linux":
        parent = os.getppid()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
