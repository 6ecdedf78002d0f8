"""Forks for each caller at the socket that is its standard input."""

import gc
import importlib
import os
import pickle
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress

PRELOADED = [
    "speechlm.api",
    "speechlm.stages.s5_train.decoding",
    "speechlm.stages.s5_train.trainer",
    "transformers.models.whisper.modeling_whisper",
    "matplotlib.figure",
    "peft",
]


def accept():
    """Returns only in a fork, with its caller."""
    listener = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        caller, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.detach()
            return caller
        caller.close()


def watch(program, caller, ended):
    """Tells the caller how the program ended. If the caller ends first, so does the program."""
    with suppress(OSError):
        caller.sendall(pickle.dumps(program))
        if caller in select.select([caller, ended], [], [])[0]:
            os.killpg(program, signal.SIGKILL)
        caller.sendall(pickle.dumps(os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])))
    os._exit(0)


def become(caller):
    """Takes over its files, folder and environment, and returns its arguments."""
    files = socket.recv_fds(caller, 1, 4)[1]
    with caller.makefile("rb") as stream:
        words, folder, environment = pickle.load(stream)
    ended, running = os.pipe()
    if program := os.fork():
        os.close(running)
        os.setpgid(program, program)
        watch(program, caller, ended)
    caller.close()
    os.close(ended)
    for number, file in enumerate(files):
        os.dup2(file, number)
        os.close(file)
    sys.stdin, sys.stdout, sys.stderr = (
        os.fdopen(number, mode, buffering=1, closefd=False) for number, mode in enumerate("rww")
    )
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    first = folder if words[0] == "-m" else os.path.dirname(words[0])
    sys.path[:1] = first, *environment["PYTHONPATH"].split(os.pathsep)
    # Or a run that forgot to seed them would look reproducible.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].seed()
    return words


if __name__ == "__main__":
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    words = become(accept())
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")
