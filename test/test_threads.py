"""The number of threads follows the cores that other programs leave."""

import os
from types import SimpleNamespace

import pytest
import torch

from speechlm import threads


@pytest.fixture
def machine(monkeypatch):
    """Eight cores, of which we may use four. Returns our threads after a second of some load."""
    now = SimpleNamespace(seconds=0.0, own=0.0, busy=[0.0] * 8, threads=4)

    def cpu_times(percpu):
        return [SimpleNamespace(user=busy, nice=0, system=0) for busy in now.busy]

    def second(*others):
        now.seconds += 1
        now.own += sum(1 - load for load in others[: now.threads])
        for core, load in enumerate(others):
            now.busy[core] += 1 if core < now.threads else load
        threads.fit_threads()
        return now.threads

    clock = SimpleNamespace(monotonic=lambda: now.seconds, process_time=lambda: now.own)
    monkeypatch.setattr(threads, "time", clock)
    monkeypatch.setattr(threads, "_cores", lambda: {0, 1, 2, 3})
    monkeypatch.setattr(threads, "_load", None)
    monkeypatch.setattr(threads.psutil, "cpu_times", cpu_times)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "register_at_fork", lambda **_: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: now.threads)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: setattr(now, "threads", count))
    return second


def test_threads_give_way_and_come_back(machine):
    threads.watch_load()
    assert machine(0, 0, 0, 0.1) == 4
    assert machine(0, 0, 0, 0, 1, 1, 1, 1) == 4
    assert machine(0, 0, 0.5, 0.5) == 3
    assert machine(0.8, 0.8, 0.8, 1) == 1
    assert machine(0, 0, 0, 0) == 4


def test_a_users_own_number_is_kept(machine):
    os.environ["OMP_NUM_THREADS"] = "4"
    threads.share_cores(2)
    threads.watch_load()
    assert machine(0.9, 0.9, 0.9, 0.9) == 4 and os.environ["OMP_NUM_THREADS"] == "4"


def test_a_ranks_share_gives_way_too(machine):
    threads.share_cores(1)
    threads.watch_load()
    assert machine(0.9, 0.9, 0.9, 0.9) == 1
