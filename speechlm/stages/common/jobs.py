"""Running part of a stage through one of cmd.sh's runners, and watching it."""

import gc
import logging
import os
import re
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
from speechlm.signals import EXIT_STOPPED, StopRequest, die_with_parent, flush_output
from speechlm.stages.common.run import Run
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
    flush_output()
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


def stays_on_cpu(run: Run) -> bool:
    return run.ngpu == 0 or bool(run.nproc)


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
    accelerated: bool = False,
) -> None:
    """Run at most `jobs` jobs of a stage. Progress is counted by which of `outputs` exist.

    Only `accelerated` jobs use an accelerator. With --ngpu, each has one to itself.
    """
    _remove_logs(log_dir, stage)
    command = shlex.split(runner)
    if accelerated and run.ngpu:
        jobs = min(jobs, run.ngpu * run.num_nodes)
        command += ["--gpu", "1"]
    command += [f"JOB=1:{jobs}"]
    command += [str(log_dir / f"{stage}.JOB.log"), sys.executable, "-m", "speechlm.bin.stage"]
    command += [stage, "--job", "JOB", "--nj", str(jobs), "--workdir", str(run.workdir)]
    command += ["--tag", run.experiment.name, "--config", str(freeze_config(run, log_dir))]
    if not accelerated or stays_on_cpu(run):
        command += ["--ngpu", "0"]
    elif run.ngpu:
        command += ["--ngpu", str(run.ngpu)]
    missing = [output for output in outputs if not output.exists()]
    with Progress(stage, len(outputs), "shards", done=len(outputs) - len(missing)) as progress:

        def count() -> None:
            before = len(missing)
            missing[:] = [output for output in missing if not output.exists()]
            progress.advance(before - len(missing))

        status = call(command, count, **_JOB_ENVIRONMENT)
    if status:
        causes = "".join(map(_last_words, _logs(log_dir, stage)))
        raise UserError(f"a job failed with status {status}.{causes}")


def _logs(log_dir: Path, stage: str) -> list[Path]:
    found = log_dir.glob(f"{stage}.*.log")
    return sorted(log for log in found if re.fullmatch(rf"{stage}\.[1-9]\d*\.log", log.name))


def _remove_logs(log_dir: Path, stage: str) -> None:
    for log in _logs(log_dir, stage):
        # Kaldi's and ESPnet's logs have the same names, but no frozen config beside them.
        if not any(log_dir.glob(f"config.{'[0-9a-f]' * 16}.yaml")):
            raise UserError(
                f"{log} was not written by speechlm, and is not overwritten. Move it away, or "
                "use another --workdir."
            )
        log.unlink()


def _last_words(log: Path) -> str:
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    failed = any(line.startswith(("error:", "Traceback")) for line in lines)
    return f"\n{log}: {lines[-1].removeprefix('error: ')}" if failed else ""
