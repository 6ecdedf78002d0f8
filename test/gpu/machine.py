"""Starting the processes of a check, each with a log, none outliving the deadline."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


class Machine:
    def __init__(self, device, folder, seconds):
        """`device` is torch's name for its kind. On `cpu`, the checks are only rehearsed."""
        self.device, self.folder, self.rehearses = device, folder, device == "cpu"
        self.deadline = time.monotonic() + seconds
        self._results, self._lock = {}, threading.Lock()
        self._context = multiprocessing.get_context("forkserver")
        if self.rehearses:  # It saves each run its imports, but a GPU's driver cannot be forked.
            os.environ["DS_ACCELERATOR"] = "cpu"
            self._context.set_forkserver_preload(["speechlm.bin.train", "speechlm.train.trainer"])

    def once(self, name, work):
        """What several checks need is done by the first; the others wait, and share its fate."""
        with self._lock:
            is_first = name not in self._results
            result = self._results.setdefault(name, Future())
        if is_first:
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)
        return result.result()

    def recipe(self, name, workdir, *options):
        """Runs it in `workdir`, under the folder of this run, and returns its output."""
        log = self.folder / f"{workdir}.log"
        command = [REPO / "egs" / name / "run.sh", "--workdir", self.folder / workdir, *options]
        with log.open("ab") as output:
            process = subprocess.Popen(
                list(map(str, command)), stdout=output, stderr=output, start_new_session=True
            )
        self._wait(process.pid, process.poll, log, expected=0)
        return log.read_text(errors="replace")

    def train(self, name, device, arguments, killed_at=None):
        """`speechlm train` into the folder `name`. Returns its output."""
        log = self.folder / f"{name}.{'killed.' * bool(killed_at)}log"
        log.touch()
        arguments = ["--output-dir", str(self.folder / name), *map(str, arguments)]
        process = self._context.Process(target=_train, args=(arguments, device, killed_at, log))
        with self._lock:  # Starting one polls the others, which only one thread may do at a time.
            process.start()

        def poll():
            with self._lock:
                return process.exitcode

        self._wait(process.pid, poll, log, expected=-signal.SIGKILL if killed_at else 0)
        output = log.read_text(errors="replace")
        if f"training on {device}" not in output:
            raise Failed(f"it did not train on {device}; see {log}")
        return output

    def _wait(self, pid, poll, log, expected):
        while (status := poll()) is None:
            if time.monotonic() > self.deadline:
                for kill in (os.killpg, os.kill):
                    with suppress(ProcessLookupError):
                        kill(pid, signal.SIGKILL)
                raise Failed(f"out of time; see {log}")
            time.sleep(0.1)
        if status != expected:
            lines = log.read_text(errors="replace").splitlines()
            causes = [line for line in lines if "error" in line.partition(": ")[0].lower()]
            raise Failed(f"status {status}: {causes[0][:200] if causes else ''}; see {log}")


class _KillAt(logging.Handler):
    def __init__(self, step):
        super().__init__()
        self._line = f"step {step}/"

    def emit(self, record):
        if record.getMessage().startswith(self._line):
            os.kill(os.getpid(), signal.SIGKILL)


def _train(arguments, device, killed_at, log):
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    if device == "cpu":
        import torch

        os.environ["DS_ACCELERATOR"] = "cpu"
        # The layers are traced, without the minute that it takes to generate C++ for them.
        torch.compile = partial(torch.compile, backend="aot_eager")
    else:
        arguments.append("--require-accelerator")
    if killed_at:
        logging.getLogger("speechlm").addHandler(_KillAt(killed_at))

    from speechlm.bin import cli, train

    sys.argv[1:] = arguments
    cli.run(train.main)
