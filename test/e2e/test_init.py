"""`speechlm init`, from a wheel that is built here and unpacked elsewhere."""

import os
import shutil
import subprocess
import sys

import toy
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
    assert speechlm("init", "demo", "my demo/home", "--stages", **options).returncode == 0
    count = 'wc -l < "${dumpdir}/train/text" >> counted'
    toy.add_stage(tmp_path / "my demo/home/speechlm.sh", 2.5, count)
    assert str(site) in (tmp_path / "my demo/home/run.sh").read_text()
    small = "--num_train 60 --num_valid 3 --num_test 3"
    command = ["my demo/home/run.sh", "--stop_stage", "4", "--local_data_opts", small]
    subprocess.run(command, check=True, timeout=300, **options)
    assert list((tmp_path / "my demo/home").glob("dump/tokens/test/wav.scp-*/tokens.json"))
    # The copy also finds the package when it is started without run.sh.
    options["env"]["SPEECHLM_BIN"] = os.path.dirname(sys.executable)
    command = ["my demo/home/speechlm.sh", "--recipe", "my demo/home", "--stage", "2.5"]
    subprocess.run([*command, "--stop_stage", "3"], check=True, timeout=300, **options)
    assert (tmp_path / "counted").read_text().split() == ["60", "60"]

    again = speechlm("init", "demo", "my demo", **options)
    assert again.returncode == 2 and "not empty" in again.stderr
