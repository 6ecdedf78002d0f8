#!/usr/bin/env python3
"""Run a program, an array of jobs, or one copy per node, all on this machine.

--gpu gives each node GPUs of its own. --mem, --time, --name and --config are for schedulers and
have no effect here.
"""

from __future__ import annotations

import os
import socket

from jobs import OPTIONS, Request, UsageError, report, run_command_line, say
from processes import Signals, supervise


def count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def free_loopback_address() -> tuple[str, int]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()


def gpus_of_node(node: int, count: int) -> str:
    """The node's share of the visible ones. Numbers that the machine lacks stand for no GPU."""
    numbers = ",".join(map(str, range((node + 1) * count)))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", numbers).split(",")
    return ",".join(visible[node * count : (node + 1) * count])


def run_locally(request: Request) -> int:
    options = request.options
    if unknown := sorted(options.keys() - OPTIONS):
        raise UsageError(f"unknown option --{unknown[0].replace('_', '-')}; see --help.")
    master = free_loopback_address() if "num_nodes" in options else None
    nodes = range(request.num_nodes)
    jobs = [request.job(index, node, master) for index in request.indices for node in nodes]
    if len(nodes) > 1:
        at_once = len(nodes)
        if gpus := int(options.get("gpu", 0)):
            for node, job in enumerate(jobs):
                job.env["CUDA_VISIBLE_DEVICES"] = gpus_of_node(node, gpus)
    elif "max_jobs_run" in options:
        at_once = int(options["max_jobs_run"])
    else:
        at_once = max(1, count_cores() // int(options.get("num_threads", 1)))

    signals = Signals()
    ended = supervise(jobs, signals, at_once=at_once, fail_together=len(nodes) > 1)
    status = report(ended)
    if signals.first is not None and len(ended) < len(jobs):
        say(f"stopped by a signal before {len(jobs) - len(ended)} of {len(jobs)} jobs had started.")
        return status or 128 + signals.first
    return status


if __name__ == "__main__":
    run_command_line(run_locally)
