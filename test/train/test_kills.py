"""`speechlm train` under real signals, kills and several nodes."""

import fcntl
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import termios
import time
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
import toy
from support import REPO, speechlm
from warm_start import warm_starts

from speechlm.errors import UserError
from speechlm.stages import s5_train
from speechlm.stages.common.run import Launch
from speechlm.train import interface
from speechlm.train.restarts import Start, note_start

STEPS = 60
SETTINGS = [f"train.max_steps={STEPS}", "train.save_every=4", "train.valid_every=20"]


@pytest.fixture(scope="module")
def arguments(toy_workdir):
    def of(experiment, *overrides):
        config = toy_workdir / "config.yaml"
        return ["--train-config", config, "--output-dir", experiment, *SETTINGS, *overrides]

    return of


@pytest.fixture(scope="module")
@warm_starts()
def unbroken(tmp_path_factory, arguments):
    experiment = tmp_path_factory.mktemp("unbroken")
    result = speechlm("train", *arguments(experiment))
    assert result.returncode == 0, result.stderr
    return experiment


def logged_steps(experiment):
    path = experiment / "metrics.jsonl"
    return path.read_text().count('"split": "train"') if path.exists() else 0


def assert_same_run(experiment, unbroken, tolerance):
    for split in ("train", "valid"):
        ours, theirs = (toy.read_metrics(folder, split) for folder in (experiment, unbroken))
        assert [line["step"] for line in ours] == [line["step"] for line in theirs]
        expected = pytest.approx([line["loss"] for line in theirs], rel=tolerance)
        assert [line["loss"] for line in ours] == expected


def test_three_kills_and_four_layouts_match_the_unbroken_run(tmp_path, arguments, unbroken):
    experiment = tmp_path / "exp"
    layouts = [(2, 2, 30, 10), (1, 0, 1000, 23), (3, 3, 20, 38), (2, 1, 1, None)]
    for ranks, stage, micro, kill_at in layouts:
        settings = f"train.zero_stage={stage}", f"train.micro_batch_tokens={micro}"
        command = [*toy.torchrun(ranks), "-m", "speechlm.bin.train"]
        with toy.Background(tmp_path / "log", *command, *arguments(experiment, *settings)) as job:
            if kill_at:
                job.wait_until(lambda kill_at=kill_at: logged_steps(experiment) >= kill_at)
                workers = psutil.Process(job.process.pid).children()
            else:
                assert job.wait() == 0, job.output
        assert "deprecated" not in job.output and "Warning" not in job.output
        assert ("resuming from" in job.output) == (kill_at != 10)
        # Only torchrun was killed; its ranks must not train on without it.
        deadline = time.monotonic() + 10
        while any(is_alive(worker) for worker in workers):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert_same_run(experiment, unbroken, 1e-3)


SCARCE_MEMORY = """
import os

if os.environ.get("RANK") == "1":
    import torch
    from speechlm.nn.network import Network

    real, passes = Network.forward, []

    def forward(self, packed):
        passes.append(None)
        if len(passes) > 6 and packed.sizes[1:] and sum(packed.sizes) > 25:
            raise torch.OutOfMemoryError
        return real(self, packed)

    Network.forward = forward
"""


@warm_starts()
def test_under_zero_the_ranks_start_again_when_one_runs_out_of_memory(
    tmp_path, toy_workdir, unbroken, caplog
):
    (plugin := tmp_path / "scarce.py").write_text(SCARCE_MEMORY)
    settings = *SETTINGS, "train.zero_stage=2", f"plugins=[{plugin}]"
    run = replace(toy.make_run(toy_workdir, *settings, experiment=tmp_path / "exp"), nproc=2)
    program = [sys.executable, "-m", "speechlm.bin.train_model", str(run.save())]
    launch = Launch([str(REPO / "utils/run.py")], 1, run.experiment / "log/train.log", program)
    with caplog.at_level("INFO", "speechlm"):
        s5_train.execute(replace(run, launch=launch))
    assert re.search("rank 1 ran out of memory.*ranks again.*resuming from", caplog.text, re.S)
    assert "Traceback" not in caplog.text and not list(run.experiment.glob("log/micro*"))
    assert_same_run(run.experiment, unbroken, 1e-3)


@pytest.mark.parametrize(
    ("start", "zero_stage", "named"),
    [
        (Start(True), 3, []),
        (Start(True), 1, ["zero_stage"]),
        (Start(True, 812), 3, ["micro_batch_tokens"]),
        (Start(False, 812), 1, []),
    ],
)
def test_a_killed_rank_gets_only_advice_that_can_help(
    tmp_path, toy_workdir, start, zero_stage, named
):
    run = toy.make_run(toy_workdir, f"train.zero_stage={zero_stage}", experiment=tmp_path)
    note_start(tmp_path / "rank", start)
    program = ["bash", "-c", 'cp "$0"/rank/log/* "$0"/log; kill -KILL $$', str(tmp_path)]
    launch = Launch([str(REPO / "utils/run.py")], 1, tmp_path / "log/train.log", program)
    with pytest.raises(UserError, match="host's memory") as failure:
        s5_train.execute(replace(run, nproc=2, launch=launch))
    assert re.findall(r"train\.(?!log)(\w+)", str(failure.value)) == named


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_closed_terminal_saves_and_stops_every_rank(tmp_path):
    script = toy.make_recipe(tmp_path / "recipe", tmp_path / "corpus")
    options = ["--corpus", tmp_path / "corpus", "--nj", 1, "--nproc", 2]
    options += ["--set", "train={max_steps: 9999, valid_every: 9999, save_every: 9999}"]
    window, terminal = os.openpty()
    process = subprocess.Popen(
        [script, *map(str, options)],
        stdout=terminal,
        stderr=terminal,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(1, termios.TIOCSCTTY, 0),
    )
    os.close(terminal)
    try:
        shown = b""
        while b"step 3/" not in shown:
            assert select.select([window], [], [], 240)[0], shown
            shown += os.read(window, 4096)
        everyone = psutil.Process(process.pid).children(recursive=True)
        os.close(window)
        os.killpg(process.pid, signal.SIGHUP)  # The kernel has told the leader; a shell tells all.
        assert process.wait(120) == 75
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    experiment = tmp_path / "recipe" / "exp" / "default"
    saved = [path.name for path in (experiment / "checkpoints").iterdir()]
    assert saved == [f"step_{logged_steps(experiment)}"]
    assert not any(map(is_alive, everyone))


def test_under_nohup_a_hangup_stays_ignored():
    script = """
import os, signal
from speechlm.signals import StopRequest
with StopRequest() as stop:
    os.kill(os.getpid(), signal.SIGHUP)
print(stop.requested)
"""
    for launcher, heard in (([], b"True\n"), (["nohup"], b"False\n")):
        command = [*launcher, sys.executable, "-c", script]
        assert subprocess.run(command, capture_output=True, timeout=60).stdout == heard


def test_the_master_listens_where_the_other_nodes_are(monkeypatch):
    """Its own name leads to loopback, as Debian's /etc/hosts has it."""
    cards = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "ib0": "10.0.0.1"}
    addresses = {name: [SimpleNamespace(address=address)] for name, address in cards.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    store = torch.distributed.HashStore()
    monkeypatch.setattr(interface, "_own_address", {"master": "10.0.0.2"}.get)
    addresses["eth7"] = [SimpleNamespace(address="10.0.0.2")]
    assert interface.interface_to_others("master", store, is_last_rank=True) == "eth7"
    routes = {"master": "127.0.0.1", "10.0.0.2": "10.0.0.1"}
    monkeypatch.setattr(interface, "_own_address", routes.get)
    assert interface.interface_to_others("master", store, is_last_rank=False) == "ib0"


def two_nodes(tmp_path, train_arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [
        toy.Background(
            tmp_path / f"node{node}.log",
            *[*launcher, f"--node-rank={node}", "-m", "speechlm.bin.train", *train_arguments],
        )
        for node in (0, 1)
    ]


def test_two_nodes_exit_when_a_rank_dies_then_resume_and_match_one(tmp_path, arguments, unbroken):
    experiment = tmp_path / "exp"
    first, second = two_nodes(tmp_path, arguments(experiment, "train.zero_stage=2"))
    with first, second:
        first.wait_until(lambda: logged_steps(experiment) >= 10)
        psutil.Process(second.process.pid).children()[0].kill()
        assert first.wait(60) != 0 and second.wait(60) != 0
    first, second = two_nodes(tmp_path, arguments(experiment, "train.zero_stage=2"))
    with first, second:
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
    assert_same_run(experiment, unbroken, 1e-4)


def test_damage_a_full_disk_and_a_move_lose_nothing(tmp_path, arguments, unbroken):
    experiment = tmp_path / "exp"
    command = [sys.executable, "-m", "speechlm.bin.train"]
    with toy.Background(tmp_path / "log", *command, *arguments(experiment)) as job:
        job.wait_until(lambda: logged_steps(experiment) >= 13)
        os.kill(job.process.pid, signal.SIGSTOP)
        second = speechlm("train", *arguments(experiment))
        assert second.returncode == 2 and "another run is writing" in second.stderr
        os.kill(job.process.pid, signal.SIGINT)
        os.kill(job.process.pid, signal.SIGCONT)
        assert job.wait() == 75, job.output

    changed = speechlm("train", *arguments(experiment, "model.layers=3"))
    assert changed.returncode == 2 and "model.layers was 2, now 3" in changed.stderr

    experiment = experiment.rename(tmp_path / "moved exp")
    saved = sorted((experiment / "checkpoints").iterdir(), key=lambda path: int(path.name[5:]))
    os.truncate(saved[-1] / "optimizer.safetensors", 5000)
    shutil.copytree(saved[-1], experiment / "checkpoints" / ".step_99.partial")
    # Files may grow to 100 kB: the metrics fit, and a checkpoint does not.
    limited = ["bash", "-c", 'ulimit -f 100 && exec "$@"', "bash", *command]
    with toy.Background(tmp_path / "log", *limited, *arguments(experiment)) as job:
        assert job.wait() == 2, job.output
    assert f"passing over {saved[-1]}" in job.output and ".step_99.partial" in job.output
    assert f"cannot save {experiment}" in job.output and "File too large" in job.output
    assert "Traceback" not in job.output

    resumed = speechlm("train", *arguments(experiment))
    assert resumed.returncode == 0 and f"resuming from {saved[-2]}" in resumed.stderr
    assert_same_run(experiment, unbroken, 1e-5)
