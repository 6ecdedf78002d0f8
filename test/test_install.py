import os
import subprocess

from support import REPO


def test_a_rebuild_that_was_cut_off_does_not_pass_for_installed(tmp_path):
    (python := tmp_path / "python").write_text('#!/bin/sh\n[ "$1" = -c ]\n')  # It makes no venv.
    python.chmod(0o755)
    (venv := tmp_path / "venv").mkdir()
    inputs = b"".join((REPO / name).read_bytes() for name in ("setup.py", "tools/constraints.txt"))
    checksum = subprocess.check_output(["cksum"], input=inputs, timeout=60).decode().strip()
    (venv / ".installed-base").write_text(f"{checksum} {REPO}\n")

    def install(*extras):
        environment = os.environ | {"PYTHON": str(python), "SPEECHLM_VENV": str(venv)}
        return subprocess.call([REPO / "tools/install.sh", *extras], env=environment, timeout=60)

    assert [install(), install("wandb"), install()] == [0, 2, 2]
