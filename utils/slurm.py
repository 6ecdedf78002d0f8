#!/usr/bin/env python3
"""Run a program, an array of jobs, or one copy per node through Slurm, and wait for the end.

--config names the file that maps the other options to sbatch's; the default is
egs/TEMPLATE/conf/slurm.conf.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jobs import Job, Request, UsageError, report, run_command_line, say
from processes import Signals, start_guard
from slurm_conf import sbatch_command
from slurm_job import Mailbox, without_heading

UTILS = Path(__file__).resolve().parent
DEFAULT_CONFIG = UTILS.parent / "egs" / "TEMPLATE" / "conf" / "slurm.conf"
WARNING_SECONDS = 120
"""How long before its time limit a job gets SIGUSR1."""
LONGEST_POLL_SECONDS = 15
SILENT_CONTROLLER_SECONDS = 3600
FINDING_THE_CONTROLLER = "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"


def slurm(*command: str, script: str = "") -> subprocess.CompletedProcess[str]:
    # Those of a job that we run in would pass to the new one, and contradict its options. A user's
    # SQUEUE_STATES and the like would hide jobs from us.
    foreign = "SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_"
    env = {
        key: value
        for key, value in os.environ.items()
        if key in FINDING_THE_CONTROLLER or not key.startswith(foreign)
    }
    try:
        # In a session of its own, Ctrl-C cannot lose us the id of a job just submitted.
        return subprocess.run(
            command,
            input=script,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            env=env,
            start_new_session=True,
            check=False,
        )
    except FileNotFoundError:
        raise UsageError(
            f"{command[0]} is not on PATH. Run on a machine that submits Slurm jobs, "
            "or set cmd_backend to local."
        ) from None


def submit(request: Request, site_command: list[str], mailbox: Mailbox) -> tuple[str, list[str]]:
    """The job's id, and the options that name its cluster if sbatch chose one."""
    output = str(mailbox.folder).replace("%", "%%") + ("/%a.out" if request.variable else "/1.out")
    required = [
        *("--parsable", "--export=ALL", "--open-mode=append", f"--output={output}"),
        *(f"--nodes={request.num_nodes}", "--ntasks-per-node=1"),
    ]
    if request.variable is not None:
        limit = f"%{request.options['max_jobs_run']}" if "max_jobs_run" in request.options else ""
        required.append(f"--array={request.indices[0]}-{request.indices[-1]}{limit}")
    name = re.sub(r"[^\w-]", "_", request.log.name.partition(".")[0]) or "job"
    batch = [sys.executable, str(UTILS / "slurm_job.py"), "batch", str(mailbox.folder)]
    # Options in the script yield to those on the command line, and so to slurm.conf.
    script = (
        "#!/bin/sh\n"
        f"#SBATCH --job-name={name} --requeue --signal=USR1@{WARNING_SECONDS}\n"
        f"exec {shlex.join(batch)}\n"
    )
    result = slurm(*site_command, *required, script=script)
    job_id = re.search(r"^(\d+)(?:;(.+))?$", result.stdout, re.MULTILINE)
    if result.returncode or job_id is None:
        raise UsageError(
            f"Slurm refused `{shlex.join(site_command)}`; check the options in cmd.sh and "
            f"slurm.conf. It said: {(result.stderr or result.stdout).strip()}"
        )
    return job_id[1], [f"--clusters={job_id[2]}"] if job_id[2] else []


def wait(job_id: str, cluster: list[str], mailbox: Mailbox, signals: Signals) -> None:
    """Return once the job has left the queue, passing signals on to it meanwhile."""
    started = last_answer = time.monotonic()
    next_poll = started
    told = {"None", "JobArrayTaskLimit", "BeginTime"}  # Reasons for waiting that are no news.
    while True:
        for number in signals.take():
            mailbox.stop.touch()
            # Unlike a plain scancel, this leaves the job all the time it needs to save.
            name = signal.Signals(number).name
            slurm("scancel", *cluster, "--state=RUNNING", f"--signal={name}", job_id)
            started = next_poll = time.monotonic()
        if (now := time.monotonic()) >= next_poll:
            if signals.first is not None:
                slurm("scancel", *cluster, "--state=PENDING", job_id)
            queue = slurm("squeue", *cluster, "--noheader", "--jobs", job_id, "--format=%T %r")
            if queue.returncode == 0 or "Invalid job id" in queue.stderr:
                if not without_heading(queue.stdout):
                    return
                last_answer = now
                for reason in set(re.findall(r"^PENDING (.+)", queue.stdout, re.MULTILINE)) - told:
                    say(f"job {job_id} is waiting in the queue ({reason})")
                    told.add(reason)
            elif now - last_answer > SILENT_CONTROLLER_SECONDS:
                raise UsageError(f"squeue keeps failing for job {job_id}: {queue.stderr.strip()}")
            # Short jobs are noticed at once, and long ones spare the controller.
            next_poll = now + min(0.5 + (now - started) / 20, LONGEST_POLL_SECONDS)
        time.sleep(0.1)


def collect(request: Request, mailbox: Mailbox, fallback: int) -> list[tuple[Job, int]]:
    """The statuses in the order the jobs ended; a job that left none gets `fallback`."""
    ended, lost = [], []
    for index in request.indices:
        for node in range(request.num_nodes):
            job, status = request.job(index, node), mailbox.read_status(index, node)
            if status is None:
                lost.append((job, fallback))
            else:
                ended.append((mailbox.status_file(index, node).stat().st_mtime, job, status))
            # Only Slurm's own output tells of a time limit, a lost node or a lack of memory.
            messages = mailbox.folder / f"{index}.out"
            if status is None or status > 128:
                with job.log.open("ab") as log:
                    log.write(messages.read_bytes() if messages.exists() else b"")
                    if status is None:
                        log.write(b"error: Slurm cancelled or killed this job.\n")
    return [(job, status) for _, job, status in sorted(ended, key=lambda end: end[0])] + lost


def run_on_slurm(request: Request) -> int:
    site_command = sbatch_command(
        Path(request.options.get("config", DEFAULT_CONFIG)), request.options
    )
    signals = Signals()
    request.log.parent.mkdir(parents=True, exist_ok=True)
    mailbox = Mailbox(Path(tempfile.mkdtemp(prefix=".slurm.", dir=request.log.parent)).absolute())
    try:
        mailbox.write_arguments(sys.argv[1:])
        for index in request.indices:
            for node in range(request.num_nodes):
                request.job(index, node).log.write_bytes(b"")
        job_id, cluster = submit(request, site_command, mailbox)
        guard = start_guard("scancel", *cluster, job_id)
        say(f"submitted job {job_id}")
        wait(job_id, cluster, mailbox, signals)
        guard.kill()
        return report(collect(request, mailbox, 128 + signals.first if signals.first else 1))
    finally:
        shutil.rmtree(mailbox.folder, ignore_errors=True)


if __name__ == "__main__":
    run_command_line(run_on_slurm)
