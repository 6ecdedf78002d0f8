"""Which device a job gets, which logs it replaces, and what is told of its failure."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import toy
from support import REPO

from speechlm.config import Config, load_config
from speechlm.devices import computing_on
from speechlm.errors import UserError
from speechlm.stages import s7_decode
from speechlm.stages.common import jobs
from speechlm.stages.common.run import Launch, Run
from speechlm.tokenizers.pretrained import compute_device


@pytest.fixture
def submit(tmp_path, monkeypatch):
    def submit(accelerated=False, **options):
        commands = []
        monkeypatch.setattr(jobs, "call", lambda command, *_, **__: commands.append(command))
        words = ["slurm.py --mem '4 G'", "JOB=1:9", str(tmp_path / "tokenize.JOB.log"), "program"]
        run = Run(config=Config(), workdir=tmp_path, experiment=tmp_path / "exp", **options)
        jobs.run_array(replace(run, launch=Launch.parse(words)), None, 8, [], accelerated)
        return " ".join(commands[0])

    return submit


@pytest.mark.parametrize(
    ("accelerated", "options", "start", "end"),
    [
        (True, {"ngpu": 2, "num_nodes": 2}, "--gpu 1 JOB=1:4", "program --nj 4"),
        (True, {}, "JOB=1:8", "program --nj 8"),
        (True, {"ngpu": 0}, "JOB=1:8", "program --nj 8"),
        (False, {"ngpu": 2}, "JOB=1:8", "program --nj 8 --cpu"),
    ],
)
def test_only_jobs_that_use_a_gpu_ask_for_one(submit, accelerated, options, start, end):
    command = submit(accelerated, **options)
    assert command.startswith(f"slurm.py --mem 4 G {start} ") and command.endswith(end)


@pytest.mark.parametrize(
    ("options", "flags", "place"),
    [
        ({"ngpu": 2}, "", 1),
        ({}, "--cpu", "cpu"),
        ({"ngpu": 0}, "", "cpu"),
        ({"nproc": 2}, "", "cpu"),
    ],
)
def test_a_job_computes_where_the_run_was_told_to(tmp_path, options, flags, place):
    config = load_config(toy.write_config(tmp_path / "config.yaml"))
    run = Run(config=config, workdir=tmp_path, experiment=tmp_path / "exp", nj=3, **options)
    assert Run.load(run.save()) == run
    script = """
from speechlm.bin.job import run_share
from speechlm.devices import current_place
run_share(lambda run, number, jobs: print(number, jobs, current_place()))
"""
    command = [sys.executable, "-c", script, run.save(), "--job", "2", *flags.split()]
    assert subprocess.check_output(command, text=True, timeout=60) == f"1 3 {place}\n"


@pytest.mark.parametrize(("options", "ngpu"), [({}, 1), ({"ngpu": 0}, 0), ({"nproc": 2}, None)])
def test_stage_7_takes_a_gpu_that_is_there_unless_told_not_to(tmp_path, monkeypatch, options, ngpu):
    runs = []
    monkeypatch.setattr(s7_decode, "sees_accelerator", lambda: True)
    monkeypatch.setattr(Run, "workspace", lambda _: None)
    monkeypatch.setattr(s7_decode, "decodings", lambda *_: [])
    monkeypatch.setattr(s7_decode, "run_array", lambda run, *_, **o: runs.append((run.ngpu, o)))
    s7_decode.execute(Run(config=Config(), workdir=tmp_path, experiment=tmp_path, **options))
    assert runs == [(ngpu, {"accelerated": bool(ngpu)})]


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


FAILING = """
import sys
from speechlm import UserError
from speechlm.bin.cli import run

def main():
    print("working", flush=True)
    if sys.argv[1] == "2":
        raise RuntimeError("a fault\\nand a library's hint\\n")
    if sys.argv[1] != "4":
        raise UserError("the cause\\nThe remedy.")

run(main)
"""


def test_each_cause_of_failed_jobs_is_told_once_and_whole(tmp_path):
    log = tmp_path / "tokenize.JOB.log"
    words = [REPO / "utils/run.py", "JOB=1:4", log, sys.executable, "-c", FAILING, "JOB"]
    launch = Launch.parse([sys.executable, *map(str, words)])
    run = Run(config=Config(), workdir=tmp_path, experiment=tmp_path / "exp", launch=launch)
    with pytest.raises(UserError) as raised:
        jobs.run_array(run, None, 4, [])
    assert str(raised.value).splitlines()[1:] == [
        f"{tmp_path}/tokenize.1.log: the cause",
        "The remedy.",
        f"{tmp_path}/tokenize.2.log: RuntimeError: a fault",
        "and a library's hint",
    ]


@pytest.mark.parametrize(
    ("runner", "message"),
    [("", "must begin with a runner"), ("absent.pl -q a", "'absent.pl' is no")],
)
def test_a_wrong_runner_leads_to_cmd_sh(tmp_path, runner, message):
    with pytest.raises(UserError, match=f"{message}.* cmd.sh"):
        jobs.run_one(Launch.parse([runner, "JOB=1:2", f"{tmp_path}/a.JOB.log", "program"]))
