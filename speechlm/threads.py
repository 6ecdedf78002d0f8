"""Computing with no more threads than other programs leave cores.

torch's threads wait for each other after every operation. While one of them has no core the rest
stand still, which makes two threads on a busy machine several times slower than one. Letting them
sleep instead of spin does not mend that, and slows an idle machine.
"""

import os
import sys
import time

import psutil

WINDOW_SECONDS = 0.5
# A core is still free if others use this share of it.
TOLERATED_LOAD = 0.25
# Tells the ranks that OMP_NUM_THREADS is their share of the cores, and not the user's choice.
_SHARE = "SPEECHLM_THREADS_ARE_A_SHARE"


def _cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _others_seconds(cores: set[int]) -> float:
    """Rises by the processor time that other processes take on these cores."""
    times = [one for number, one in enumerate(psutil.cpu_times(percpu=True)) if number in cores]
    return sum(one.user + one.nice + one.system for one in times) - time.process_time()


class _Load:
    def __init__(self) -> None:
        self.most_threads = 0
        self.restart()

    def restart(self) -> None:
        self._cores = _cores()
        self._free = len(self._cores)
        self._since, self._seconds = time.monotonic(), _others_seconds(self._cores)

    def free_cores(self) -> int:
        """During the last window; at least 1."""
        if (elapsed := time.monotonic() - self._since) >= WINDOW_SECONDS:
            before = self._seconds
            self.restart()
            taken = (self._seconds - before) / elapsed
            self._free = max(1, int(len(self._cores) - taken + TOLERATED_LOAD))
        return self._free


_load: _Load | None = None


def watch_load() -> None:
    """For our own commands. A program that imports speechlm keeps the threads that it chose."""
    global _load
    if "OMP_NUM_THREADS" not in os.environ or _SHARE in os.environ:
        _load = _Load()
        os.register_at_fork(after_in_child=_load.restart)


def share_cores(processes: int) -> None:
    """Among that many children of this process."""
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ |= {"OMP_NUM_THREADS": str(max(1, len(_cores()) // processes)), _SHARE: "1"}


def fit_threads() -> None:
    """Call it between pieces of work, in the thread that does them. It costs next to nothing."""
    if _load is None:
        return
    free = _load.free_cores()
    if (torch := sys.modules.get("torch")) is None:
        # Without torch the work is SciPy's, which reads this as it is imported.
        os.environ["OPENBLAS_NUM_THREADS"] = str(free)
        return
    _load.most_threads = _load.most_threads or torch.get_num_threads()
    if (threads := min(_load.most_threads, free)) != torch.get_num_threads():
        torch.set_num_threads(threads)
