"""Running a recipe's stage 1 script, and reading what it wrote without speechlm's own readers."""

import os
import subprocess
import sys
from pathlib import Path

from support import REPO


def data_script(recipe, corpus, folder, *options):
    """Run local/data.sh as stage 1 does. It writes `folder`/out and `folder`/store."""
    script = REPO / "egs" / recipe / "local" / "data.sh"
    return subprocess.run(
        ["bash", script, corpus, folder / "out", folder / "store", *map(str, options)],
        env={**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        capture_output=True,
        encoding="utf-8",
        timeout=120,
    )


def prepare(recipe, corpus, folder, *options):
    """The sets, as {set: {table: {id: value}}}."""
    result = data_script(recipe, corpus, folder, *options)
    assert result.returncode == 0, result.stderr
    return {
        directory.name: {
            path.name: dict(line.split(" ", 1) for line in path.read_text("utf-8").splitlines())
            for path in directory.iterdir()
        }
        for directory in (folder / "out").iterdir()
    }


def refusal(recipe, corpus, folder, *options):
    """The message for a user's mistake."""
    result = data_script(recipe, corpus, folder, *options)
    assert result.returncode == 2 and "Traceback" not in result.stderr, result.stderr
    return result.stderr
