"""The command line that every job runner takes, and how a runner reports its jobs.

The runners use only the standard library of Python 3.8, so they work before anything is installed.
"""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

RUN_AGAIN = 75
"""The exit status of a job that saved its work on a signal (EX_TEMPFAIL in sysexits.h)."""

USAGE = """\
[--gpu N] [--mem 4G] [--time T] [--num-threads N] [--max-jobs-run N] [--num-nodes N]
    [--name NAME] [--config FILE] [JOB=1:N] LOG PROGRAM [ARGUMENT...]"""
_SMALLEST = {"gpu": 0, "num_threads": 1, "max_jobs_run": 1, "num_nodes": 1}
OPTIONS = (*_SMALLEST, "mem", "time", "name", "config")
_FAILURES_SHOWN = 5


class UsageError(Exception):
    """A mistake in a runner's command line or configuration."""


@dataclass(frozen=True)
class Job:
    """One process: an element of an array, or one node's share of a program."""

    name: str
    command: list[str]
    log: Path
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    """A parsed command line."""

    options: dict[str, str]
    """By name, spelled with underscores."""
    variable: str | None
    """The placeholder of an array, usually JOB."""
    indices: range
    """The array's elements; without an array, the single index 1."""
    log: Path
    command: list[str]

    @property
    def num_nodes(self) -> int:
        return int(self.options.get("num_nodes", 1))

    def job(self, index: int, node: int, master: tuple[str, int] | None = None) -> Job:
        """The process for one index on one node. `master` is where the nodes meet."""
        name, command, log, env = "the job", self.command, self.log, {}
        if self.variable is not None:
            name = f"job {index}"
            command = [_fill_argument(word, self.variable, index) for word in command]
            log = log.with_name(_placeholder(self.variable).sub(str(index), log.name))
        if self.num_nodes > 1:
            name = f"node {node}"
        if node > 0:
            log = log.with_name(f"{log.stem}.node{node}{log.suffix}")
        if master is not None:
            env = {"MASTER_ADDR": master[0], "MASTER_PORT": str(master[1]), "NODE_RANK": str(node)}
        return Job(name, command, log, env)


def _placeholder(variable: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![^\W_]){variable}(?![^\W_])")


def _fill_argument(word: str, variable: str, index: int) -> str:
    """Fill in `JOB`, `--option=JOB` and `dir/name.JOB.ext`, but never a folder called JOB."""
    pattern = rf"(^|^--[\w-]+=){variable}$|(\.){variable}(?=$|\.[^/]*$)"
    return re.sub(pattern, lambda match: f"{match[1] or match[2] or ''}{index}", word)


def parse(arguments: Sequence[str]) -> Request:
    words = list(arguments)
    options: dict[str, str] = {}
    variable, indices = None, range(1, 2)
    while words:
        if words[0].startswith("--"):
            flag, equals, value = words.pop(0).partition("=")
            if not equals:
                if not words:
                    raise UsageError(f"{flag} needs a value.")
                value = words.pop(0)
            name = flag[2:].replace("-", "_")
            if name in _SMALLEST and not (value.isdecimal() and int(value) >= _SMALLEST[name]):
                raise UsageError(
                    f"{flag} is {value!r}; give a whole number, {_SMALLEST[name]} or more."
                )
            options[name] = value
        elif array := re.fullmatch(r"([A-Za-z_]\w*)=([^/]*)", words[0]):
            bounds = re.fullmatch(r"(\d+)(?::(\d+))?", array[2])
            if bounds is None or not 1 <= int(bounds[1]) <= int(bounds[2] or bounds[1]):
                raise UsageError(f"{words[0]} is not a range of jobs; write it like JOB=1:8.")
            variable, indices = array[1], range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1)
            words.pop(0)
        else:
            break
    if len(words) < 2:
        raise UsageError(f"give a log file and a program: {Path(sys.argv[0]).name} {USAGE}")
    request = Request(options, variable, indices, Path(words[0]), words[1:])
    if request.log.is_dir():
        raise UsageError(f"the log {request.log} is a folder; name a file.")
    if variable is not None and request.num_nodes > 1:
        raise UsageError(f"an array cannot span nodes; leave out {variable}=... or --num-nodes.")
    if variable and len(indices) > 1 and not _placeholder(variable).search(request.log.name):
        raise UsageError(
            f"all jobs would write to {request.log}; name the log like name.{variable}.log."
        )
    return request


def say(message: str) -> None:
    # Unbuffered, so that a closed terminal or pipe changes neither the jobs nor the exit status.
    with suppress(OSError):
        os.write(2, os.fsencode(f"{Path(sys.argv[0]).name}: {message}\n"))


def report(ended: Sequence[tuple[Job, int]]) -> int:
    """Name the jobs that failed, and return the status of the first in `ended` that did."""
    failed = [(job, status) for job, status in ended if status not in (0, RUN_AGAIN)]
    for job, status in failed[:_FAILURES_SHOWN]:
        names = {128 + number: f" ({number.name})" for number in signal.Signals}
        say(f"{job.name} failed with status {status}{names.get(status, '')}; its log is {job.log}")
    if len(failed) > _FAILURES_SHOWN:
        say(f"{len(failed) - _FAILURES_SHOWN} more jobs failed.")
    if failed:
        return failed[0][1]
    if any(status == RUN_AGAIN for _, status in ended):
        say("stopped with the work saved; run the same command to continue.")
        return RUN_AGAIN
    return 0


def run_command_line(runner: Callable[[Request], int]) -> NoReturn:
    if sys.argv[1:2] in (["-h"], ["--help"]):
        print(f"{sys.modules['__main__'].__doc__}\nusage: {Path(sys.argv[0]).name} {USAGE}")
        sys.exit(0)
    try:
        sys.exit(runner(parse(sys.argv[1:])))
    except (UsageError, OSError) as error:
        say(f"error: {error}")
        sys.exit(2)
