"""Spares the commands of a test their four seconds of imports.

Inside `warm_starts`, a Python that is about to run one of the slow programs hands it to a fork of
a server that has imported the libraries, and stands in for that fork until it ends.

Such forks share a hash seed, the libraries that are loaded, and what those read from the
environment. They get no limits and no SIGSTOP from their caller. Tests of these start cold.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

from support import REPO

from speechlm.signals import die_with_parent

HERE = Path(__file__).parent


def _search_path(*first):
    """The checkout comes before an installed speechlm."""
    folders = *first, REPO, HERE.parent, os.environ.get("PYTHONPATH")
    return os.pathsep.join(str(folder) for folder in folders if folder)


@cache
def _server_folder():
    folder = tempfile.TemporaryDirectory()
    variables = {"OPENBLAS_NUM_THREADS": "1", "PYTHONUTF8": "1", "PYTHONPATH": _search_path()}
    with socket.create_server(f"{folder.name}/socket", family=socket.AF_UNIX) as listener:
        subprocess.Popen(
            [sys.executable, HERE / "server.py"],
            stdin=listener,
            stdout=subprocess.DEVNULL,
            env=os.environ | variables,
            preexec_fn=die_with_parent,
        )
    return folder


@contextmanager
def warm_starts():
    """Also a decorator."""
    address = f"{_server_folder().name}/socket"
    with mock.patch.dict(os.environ, PYTHONPATH=_search_path(HERE), WARM_START_SOCKET=address):
        yield
