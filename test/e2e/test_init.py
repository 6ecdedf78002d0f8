"""`speechlm init`, from a wheel that is built here and unpacked elsewhere."""

import os
import shutil
import subprocess
import sys

from support import REPO, speechlm


def test_a_recipe_from_the_wheel_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    left_out = shutil.ignore_patterns(".*", "venv*", "dump", "exp", "downloads", "*.egg-info")
    shutil.copytree(REPO, source, ignore=left_out)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--no-index", "--target", site, source], check=True, timeout=300)
    shutil.rmtree(source)

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    # A folder's name is no variable of db.sh: here $HOME must not be taken for the corpus.
    assert speechlm("init", "demo", "my demo/home", **options).returncode == 0
    assert str(site) in (tmp_path / "my demo/home/run.sh").read_text()
    small = "--num_train 60 --num_valid 3 --num_test 3"
    command = ["my demo/home/run.sh", "--stop_stage", "4", "--local_data_opts", small]
    subprocess.run(command, check=True, timeout=300, **options)
    assert list((tmp_path / "my demo/home").glob("dump/tokens/test/wav.scp-*/tokens.scp"))

    again = speechlm("init", "demo", "my demo", **options)
    assert again.returncode == 2 and "not empty" in again.stderr
