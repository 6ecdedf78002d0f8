"""What the stages' entry points share. Each is given the file that `bin.plan` wrote."""

import signal
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from speechlm.allocator import keep_some_freed_memory
from speechlm.bin import cli
from speechlm.devices import computing_on
from speechlm.signals import EXIT_STOPPED, die_with_parent
from speechlm.stages.common.run import Run


def run_whole(execute: Callable[[Run], None]) -> NoReturn:
    """For a stage that is one job."""
    run_share(lambda run, *_: execute(run))


def run_share(job: Callable[[Run, int, int], None]) -> NoReturn:
    """`job` is given the run, its own number from 0, and the number of jobs."""

    def main() -> int:
        die_with_parent()
        parser = cli.Parser("job", __doc__)
        parser.add_argument("run", type=Path)
        parser.add_argument("--job", type=int, help="this job's number, from 1")
        parser.add_argument("--nj", type=int, help="the number of jobs; default: the run's")
        parser.add_argument("--cpu", action="store_true", help="use no accelerator")
        arguments = parser.parse()
        if arguments.job:
            keep_some_freed_memory()
        number = (arguments.job or 1) - 1
        # Not SIGUSR1: Slurm would requeue a job that may never fit into its time limit.
        for stop in signal.SIGINT, signal.SIGTERM:
            signal.signal(stop, signal.default_int_handler)
        try:
            run = Run.load(arguments.run)
            with computing_on("cpu" if arguments.cpu or run.stays_on_cpu else number):
                job(run, number, arguments.nj or run.nj)
        except KeyboardInterrupt:
            return EXIT_STOPPED
        return 0

    cli.run(main)
