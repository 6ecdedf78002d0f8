"""Which device a job gets, and which logs it replaces."""

import pytest
import torch

from speechlm.config import Config
from speechlm.devices import computing_on
from speechlm.errors import UserError
from speechlm.stages.common import jobs
from speechlm.stages.common.run import Run
from speechlm.tokenizers.pretrained import compute_device


@pytest.fixture
def submit(tmp_path, monkeypatch):
    def submit(accelerated=False, **options):
        commands = []
        monkeypatch.setattr(jobs, "call", lambda command, *_, **__: commands.append(command))
        run = Run(config=Config(), workdir=tmp_path, experiment=tmp_path / "exp", **options)
        jobs.run_array(run, "tokenize", "slurm.py", 8, tmp_path, [], accelerated)
        return " ".join(commands[0])

    return submit


@pytest.mark.parametrize(
    ("accelerated", "options", "start", "end"),
    [
        (True, {"ngpu": 2, "num_nodes": 2}, "--gpu 1 JOB=1:4", "--ngpu 2"),
        (True, {}, "JOB=1:8", ".yaml"),
        (True, {"ngpu": 0}, "JOB=1:8", "--ngpu 0"),
        (True, {"nproc": 2}, "JOB=1:8", "--ngpu 0"),
        (False, {"ngpu": 2}, "JOB=1:8", "--ngpu 0"),
    ],
)
def test_only_jobs_that_use_a_gpu_ask_for_one(submit, accelerated, options, start, end):
    command = submit(accelerated, **options)
    assert command.startswith(f"slurm.py {start} ") and command.endswith(end)


def test_jobs_take_the_gpus_in_turn(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    devices = []
    for place in (0, 1, 2, "cpu"):
        with computing_on(place):
            devices.append(str(compute_device()))
    assert devices == ["cuda:0", "cuda:1", "cuda:0", "cpu"]


def test_only_our_own_logs_are_replaced(submit, tmp_path):
    notes, numbered = tmp_path / "tokenize.notes.log", tmp_path / "tokenize.12.log"
    notes.write_text("mine")
    numbered.write_text("Kaldi's")
    with pytest.raises(UserError, match=r"tokenize\.12\.log was not written by speechlm"):
        submit()
    numbered.unlink()
    submit()
    numbered.write_text("of an earlier run")
    submit()
    assert notes.read_text() == "mine" and not numbered.exists()
