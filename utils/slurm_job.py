"""What runs inside a Slurm job, and the folder through which it talks to slurm.py.

`slurm_job.py batch FOLDER` is the batch script; through srun it starts `slurm_job.py node FOLDER
HOST PORT` on each node. Statuses travel in files, because a cluster need not keep accounts.
"""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from jobs import RUN_AGAIN, Request, parse
from processes import Signals, supervise


class Mailbox:
    """A folder beside the logs, so on a file system that the nodes share."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stop = folder / "stop"
        """Exists once the runner was told to stop: start nothing, and requeue nothing."""

    def write_arguments(self, arguments: list[str]) -> None:
        (self.folder / "arguments.json").write_text(json.dumps(arguments))

    def read_request(self) -> Request:
        return parse(json.loads((self.folder / "arguments.json").read_text()))

    def status_file(self, index: int, node: int) -> Path:
        return self.folder / f"{index}.{node}.status"

    def write_status(self, index: int, node: int, status: int) -> None:
        path = self.status_file(index, node)
        path.with_suffix(".partial").write_text(str(status))
        path.with_suffix(".partial").replace(path)

    def read_status(self, index: int, node: int) -> int | None:
        path = self.status_file(index, node)
        # Listing the folder makes NFS forget that the file was missing a moment ago.
        return int(path.read_text()) if path.name in os.listdir(self.folder) else None


def without_heading(reply: str) -> str:
    """Where a cluster is named, Slurm's commands print its name even with --noheader."""
    return re.sub(r"(?m)^CLUSTER: .*", "", reply).strip()


def _ask(*command: str) -> str:
    reply = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
    return without_heading(reply)


def _meeting_point(num_nodes: int) -> tuple[str, int]:
    host = "127.0.0.1"
    if num_nodes > 1:
        first = _ask("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()[0]
        # A node's name in Slurm need not be one that resolves.
        host = (_ask("sinfo", "-h", "-a", "-N", "-n", first, "-o", "%o").split() or [first])[0]
    # Below the ephemeral range, and different for jobs that share a node.
    return host, 20000 + int(os.environ["SLURM_JOB_ID"]) % 10000


def run_batch(mailbox: Mailbox, request: Request, index: int) -> int:
    # Slurm signals the nodes itself; this process must stay until they have saved their work.
    Signals()
    nodes = range(request.num_nodes)
    for node in nodes:
        mailbox.status_file(index, node).unlink(missing_ok=True)
    host, port = _meeting_point(request.num_nodes)
    # Since Slurm 22.05 srun no longer inherits this from sbatch.
    cores = os.environ.get("SLURM_CPUS_PER_TASK")
    options = ["--export=ALL", "--kill-on-bad-exit=1", *([f"-c{cores}"] if cores else [])]
    node_command = [sys.executable, __file__, "node", str(mailbox.folder), host, str(port)]
    if status := subprocess.call(["srun", *options, *node_command]):
        return status
    if RUN_AGAIN not in [mailbox.read_status(index, node) for node in nodes]:
        return 0
    job_id = os.environ["SLURM_JOB_ID"]
    if request.variable is not None:
        # The bare id of an array's last job would mean the whole array.
        job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{index}"
    # A job that someone cancelled saves its work too, but must not come back.
    if not mailbox.stop.exists() and _ask("squeue", "-h", "-j", job_id, "-o", "%T") == "RUNNING":
        subprocess.call(["scontrol", "requeue", job_id])
    return RUN_AGAIN


def run_node(mailbox: Mailbox, request: Request, index: int, master: tuple[str, int]) -> int:
    signals = Signals()
    node = int(os.environ["SLURM_NODEID"])
    job = request.job(index, node, master if "num_nodes" in request.options else None)
    requeued = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
    ended = supervise([] if mailbox.stop.exists() else [job], signals, at_once=1, append=requeued)
    status = ended[0][1] if ended else 128 + (signals.first or signal.SIGTERM)
    mailbox.write_status(index, node, status)
    # Any other status would make srun kill the nodes that are still saving.
    return 0 if status == RUN_AGAIN else status


def main(role: str, folder: str, host: str = "", port: str = "0") -> int:
    mailbox = Mailbox(Path(folder))
    request = mailbox.read_request()
    index = int(os.environ["SLURM_ARRAY_TASK_ID"]) if request.variable else 1
    if role == "batch":
        return run_batch(mailbox, request, index)
    return run_node(mailbox, request, index, (host, int(port)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
