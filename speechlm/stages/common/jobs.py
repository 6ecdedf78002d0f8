"""Starting a stage's command through one of cmd.sh's runners, and watching it."""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from speechlm.config import save_config
from speechlm.errors import UserError
from speechlm.progress import Progress
from speechlm.signals import EXIT_STOPPED, StopRequest, die_with_parent
from speechlm.stages.common.run import Launch, Run

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2
# One thread a job, so that no result depends on how many jobs share the cores.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def call(command: Sequence[str], watch: Callable[[], object], **environment: str) -> int:
    """Run a command to its end, passing stop signals on to it."""
    if not shutil.which(command[0]):
        raise UserError(
            f"the runner {command[0]!r} is no program on PATH. In cmd.sh, name run.py or slurm.py."
        )
    # It must not outlive this process, which holds the stage's lock.
    process = subprocess.Popen(command, env=os.environ | environment, preexec_fn=die_with_parent)
    with StopRequest(process.send_signal) as stop:
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
            watch()
    if stop.requested or process.returncode == EXIT_STOPPED:
        raise KeyboardInterrupt  # As a stop signal does at any other moment of a stage.
    return process.returncode


def run_one(launch: Launch, runner_options: Sequence[str] = (), **environment: str) -> int:
    """Run a stage that is one job, showing its log as it grows. Returns its status."""
    launch.log.unlink(missing_ok=True)
    command, shown = [*launch.runner, *runner_options, str(launch.log), *launch.program], 0

    def show_new_lines() -> None:
        nonlocal shown
        with suppress(FileNotFoundError), launch.log.open("rb") as file:
            file.seek(min(shown, os.fstat(file.fileno()).st_size))
            lines, _, unfinished = file.read().rpartition(b"\n")
            shown = file.tell() - len(unfinished)
            for line in lines.decode(errors="replace").splitlines():
                logger.info(line)

    return call(command, show_new_lines, **environment)


def run_array(
    run: Run,
    job: Callable[[Run, int, int], None],
    most_jobs: int,
    outputs: Sequence[Path],
    accelerated: bool = False,
) -> None:
    """Run a stage's array of jobs. Progress is counted by which of `outputs` exist.

    Only `accelerated` jobs use an accelerator. With --ngpu, each has one to itself.
    """
    if (launch := run.launch) is None:
        job(run, 0, 1)
        return
    stage, log_dir = launch.log.name.partition(".")[0], launch.log.parent
    _remove_logs(log_dir, stage)
    save_config(run.config, run.config_copy(log_dir))
    command, jobs = list(launch.runner), min(launch.jobs, most_jobs)
    if accelerated and run.ngpu:
        jobs = min(jobs, run.ngpu * run.num_nodes)
        command += ["--gpu", "1"]
    command += [f"JOB=1:{jobs}", str(launch.log), *launch.program, "--nj", str(jobs)]
    if not accelerated:
        command += ["--cpu"]
    missing = [output for output in outputs if not output.exists()]
    with Progress(stage, len(outputs), "shards", done=len(outputs) - len(missing)) as progress:

        def count() -> None:
            before = len(missing)
            missing[:] = [output for output in missing if not output.exists()]
            progress.advance(before - len(missing))

        status = call(command, count, **_ONE_THREAD)
    if status:
        # Jobs mostly fail alike, so each cause is told once, with its first log.
        causes = {_cause(log): log for log in reversed(_logs(log_dir, stage))}
        told = sorted(f"\n{log}: {cause}" for cause, log in causes.items() if cause)
        raise UserError(f"a job failed with status {status}.{''.join(told)}")


def _logs(log_dir: Path, stage: str) -> list[Path]:
    found = log_dir.glob(f"{stage}.*.log")
    return sorted(log for log in found if re.fullmatch(rf"{stage}\.[1-9]\d*\.log", log.name))


def _remove_logs(log_dir: Path, stage: str) -> None:
    for log in _logs(log_dir, stage):
        # Kaldi's and ESPnet's logs have the same names, but no copy of a config beside them.
        if not any(log_dir.glob(f"config.{'[0-9a-f]' * 16}.yaml")):
            raise UserError(
                f"{log} was not written by speechlm, and is not overwritten. Move it away, or "
                "use another --workdir."
            )
        log.unlink()


def _cause(log: Path) -> str:
    """Its last error, or what follows its last traceback. Either may have several lines."""
    text = log.read_text(encoding="utf-8", errors="replace")
    _, *causes = re.split(r"(?m)^(?:error: |Traceback .*\n(?: .*\n)*)", text)
    return causes[-1].strip() if causes else ""
