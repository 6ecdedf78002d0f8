"""Running part of a stage through one of cmd.sh's runners, and watching it."""

import gc
import logging
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from speechlm.config import save_config, to_plain
from speechlm.errors import UserError
from speechlm.progress import Progress
from speechlm.signals import EXIT_STOPPED, StopRequest, die_with_parent
from speechlm.stages.run import Run
from speechlm.storage import digest

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2
_JOB_ENVIRONMENT = {
    # One thread a job, so that no result depends on how many jobs share the cores.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc otherwise returns each clip's arrays to the kernel, and faults them in for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


class Stopped(Exception):
    """A signal ended the stage; the same command continues it."""


def call(command: Sequence[str], watch: Callable[[], object], **environment: str) -> int:
    """Run a command to its end, passing stop signals on to it."""
    process = subprocess.Popen(command, env=os.environ | environment, stdin=subprocess.DEVNULL)
    with StopRequest(process.send_signal) as stop:
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
            watch()
    if stop.requested or process.returncode == EXIT_STOPPED:
        raise Stopped
    return process.returncode


def call_in_fork(work: Callable[[], int]) -> int:
    """The exit status of `work`, passing stop signals on to it.

    What a stage imports and allocates ends with it, and Python need not start again for the next.
    """
    sys.stdout.flush()
    gc.freeze()  # Or the child's collector would copy every page of ours.
    if (child := os.fork()) == 0:
        die_with_parent()
        sys.exit(work())

    def forward(_: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGTERM)

    with StopRequest(forward) as stop:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if stop.requested:
        return EXIT_STOPPED
    if status < 0:
        logger.error(f"the stage was ended by a signal: {signal.strsignal(-status)}.")
    return status if status >= 0 else 128 - status


def freeze_config(run: Run, log_dir: Path) -> Path:
    """Queued jobs get the settings of now, whatever happens to the user's file meanwhile."""
    path = log_dir / f"config.{digest(to_plain(run.config))}.yaml"
    save_config(run.config, path)
    return path


def run_array(
    run: Run,
    stage: str,
    runner: str,
    jobs: int,
    log_dir: Path,
    outputs: Sequence[Path],
    runner_options: Sequence[str] = (),
) -> None:
    """Run `jobs` jobs of a stage. Progress is counted by which of `outputs` exist."""
    for old in log_dir.glob(f"{stage}.*.log"):
        old.unlink()
    command = [*shlex.split(runner), *runner_options, f"JOB=1:{jobs}"]
    command += [str(log_dir / f"{stage}.JOB.log"), sys.executable, "-m", "speechlm.bin.stage"]
    command += [stage, "--job", "JOB", "--nj", str(jobs), "--workdir", str(run.workdir)]
    command += ["--tag", run.experiment.name, "--config", str(freeze_config(run, log_dir))]
    command += ["--ngpu", str(run.ngpu)] if run.ngpu else []
    missing = [output for output in outputs if not output.exists()]
    with Progress(stage, len(outputs), "shards", done=len(outputs) - len(missing)) as progress:

        def count() -> None:
            before = len(missing)
            missing[:] = [output for output in missing if not output.exists()]
            progress.advance(before - len(missing))

        status = call(command, count, **_JOB_ENVIRONMENT)
    if status:
        logs = sorted(log_dir.glob(f"{stage}.*.log"))
        raise UserError(f"a job failed with status {status}.{''.join(map(_last_words, logs))}")


def _last_words(log: Path) -> str:
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    failed = any(line.startswith(("error:", "Traceback")) for line in lines)
    return f"\n{log}: {lines[-1].removeprefix('error: ')}" if failed else ""
