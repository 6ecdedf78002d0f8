"""Measuring memory, on Linux. Sizes are in MB."""

import re
import threading
from contextlib import suppress
from pathlib import Path

import psutil


def _field(pid, file, name):
    text = Path(f"/proc/{pid}/{file}").read_text()
    found = re.search(rf"^{name}:\s*(\d+) kB", text, re.M)
    return int(found[1]) * 1024 / 1e6 if found else 0.0  # A process that has ended has none.


def private(pid="self"):
    """All but mapped files. A page that forked processes share is divided among them."""
    return _field(pid, "smaps_rollup", "Pss_Anon")


class ResidentGrowth:
    """The exact peak of this process alone, mapped files included, over what it holds now."""

    def __init__(self):
        Path("/proc/self/clear_refs").write_text("5")
        self._before = _field("self", "status", "VmRSS")

    def read(self):
        return _field("self", "status", "VmHWM") - self._before


def watch(call, interval_seconds):
    """What `call` returns, and the peak private memory of the processes that it starts.

    Watching slows them, so such a run should not be timed.
    """
    done, peak = threading.Event(), 0.0

    def sample():
        nonlocal peak
        while not done.wait(interval_seconds):
            with suppress(OSError, psutil.Error):
                children = psutil.Process().children(recursive=True)
                peak = max(peak, sum(private(child.pid) for child in children))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        result = call()
    finally:
        done.set()
        thread.join()
    return result, peak
