"""Starting the processes of a check, each with a log, none outliving the deadline."""

import multiprocessing
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

import training

from speechlm.bin import cli

REPO = Path(__file__).resolve().parents[2]


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


class Machine:
    def __init__(self, device, name, folder, deadline):
        """`device` is torch's name for its kind. On `cpu`, the checks are only rehearsed."""
        self.device, self.name, self.rehearses = device, name, device == "cpu"
        self.folder, self.deadline, self.is_stopped = folder, deadline, False
        self._results, self.lock = {}, threading.Lock()
        # transformers' Trainer would use every GPU that it sees.
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        os.environ["CUDA_VISIBLE_DEVICES"] = "" if self.rehearses else first_gpu
        self.context = multiprocessing.get_context("forkserver")
        # It saves each run its imports. A GPU's driver, which DeepSpeed opens, cannot be forked.
        self.context.set_forkserver_preload(["torch._dynamo"])
        if self.rehearses:
            os.environ |= {"DS_ACCELERATOR": "cpu", "TRITON_INTERPRET": "1"}
            self.context.set_forkserver_preload(
                ["speechlm.bin.train", "speechlm.stages.s5_train.trainer", "workloads"]
            )

    def once(self, name, work):
        """What several checks need is done by the first; the others wait, and share its fate."""
        with self.lock:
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
        return self.output(process.pid, process.poll, log)

    def train(self, name, device, arguments, **trouble):
        """`speechlm train` into the folder `name`. Returns its output."""
        is_killed = "killed_at" in trouble
        arguments = ["--output-dir", self.folder / name, *arguments]
        child = Child(
            self, name + ".killed" * is_killed, training.train, device, arguments, trouble
        )
        output = child.output(expected=-signal.SIGKILL * is_killed)
        if f"training on {device}" not in output:
            raise Failed(f"it did not train on {device}; see {child.log}")
        return output

    def wait(self, pid, is_done, log):
        while not is_done():
            if self.is_stopped or time.monotonic() > self.deadline:
                for kill in (os.killpg, os.kill):
                    with suppress(ProcessLookupError):
                        kill(pid, signal.SIGKILL)
                raise Failed(f"{'stopped' if self.is_stopped else 'out of time'}; see {log}")
            time.sleep(0.1)

    def output(self, pid, poll, log, expected=0):
        """Of a process, once it has ended with that status."""
        self.wait(pid, lambda: poll() is not None, log)
        output = log.read_text(errors="replace")
        if poll() != expected:
            lines = output.splitlines()
            causes = [line for line in lines if "error" in line.partition(": ")[0].lower()]
            raise Failed(f"status {poll()}: {causes[0][:200] if causes else ''}; see {log}")
        return output


class Child:
    """Calls a function in a new process."""

    def __init__(self, machine, name, function, *arguments):
        self._machine, self.log = machine, machine.folder / f"{name}.log"
        self.log.touch()
        self._process = machine.context.Process(target=_call, args=(self.log, function, arguments))
        with machine.lock:  # Starting one polls the others, which only one thread may do at a time.
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with self._machine.lock:
            return self._process.exitcode

    def output(self, expected=0):
        return self._machine.output(self.pid, self.poll, self.log, expected)


class Timing(Child):
    """A workload gets ready beside the checks, and calls `turn()` to wait until it is alone."""

    def __init__(self, machine, name, workload, *arguments):
        self._pipe, other_end = machine.context.Pipe()
        super().__init__(machine, name, _time, other_end, workload, machine.device, *arguments)
        other_end.close()
        self._failure = None

    def wait_until_ready(self):
        """Or until it has failed, which `result` tells."""
        try:
            self._machine.wait(self.pid, self._pipe.poll, self.log)
        except Failed as why:
            self._failure = why

    def result(self):
        if self._failure:
            raise self._failure
        with suppress(EOFError, ConnectionError):
            self._pipe.recv()
            self._pipe.send("go")
        self.output()
        return self._pipe.recv()


def _call(log, function, arguments):
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.nice(5)  # The recipes take longest, so they come first.
    cli.run(partial(function, *arguments))


def _time(pipe, workload, *arguments):
    import workloads  # With torch, which the first process does without.

    def turn():
        pipe.send("ready")
        pipe.recv()

    pipe.send(getattr(workloads, workload)(turn, *arguments))
