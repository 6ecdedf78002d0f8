"""test/gpu/run.sh, rehearsed on the CPU."""

import json
import os
import subprocess
import time
from functools import partial
from types import SimpleNamespace

import pytest
from support import REPO

SCRIPT = REPO / "test" / "gpu" / "run.sh"


@pytest.fixture
def checks(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    import checks

    return checks


def run(folder, *arguments, **environment):
    environment |= {"OUT": str(folder / "out"), "TMPDIR": str(folder), "FSDD": str(folder / "none")}
    result = subprocess.run(
        [SCRIPT, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=1300,
    )
    document = json.loads((folder / "out" / "gpu.json").read_text())
    return result, {row["name"]: row["status"] for row in document["checks"]}


def test_the_rehearsal_passes_and_says_what_it_skips(tmp_path_factory, checks):
    from main import NAMES

    result, statuses = run(tmp_path_factory.mktemp("gpu"), "--device", "cpu")
    expected = dict.fromkeys(["packages", *NAMES, "fallbacks"], "passed")
    expected["recipes/fsdd"] = "skipped"
    assert (result.returncode, statuses) == (0, expected), result.stdout + result.stderr
    assert all(f"\n{name} " in result.stdout for name in expected)
    assert "set FSDD or CORPORA" in result.stdout


def test_timings_come_last_and_alone_and_no_failure_stops_the_rest(monkeypatch, checks):
    import main

    events = []

    def check(machine):
        time.sleep(0.1)
        events.append("check")
        raise checks.Failed("wrong")

    def timing(name, machine):
        yield ()
        events.append(name)
        yield {"mfu": 0.4}
        events.append(name)
        raise checks.Failed("too slow")

    monkeypatch.setattr(main, "CHECKS", {"check": check})
    monkeypatch.setattr(main, "TIMINGS", {name: partial(timing, name) for name in "ab"})
    monkeypatch.setattr(main.multiprocessing, "active_children", list)
    rows = main.run_checks(["a", "b", "check"], SimpleNamespace(deadline=0))
    assert events == ["check", "a", "a", "b", "b"]
    assert [row.status for row in rows] == ["failed"] * 3
    assert [row.detail() for row in rows] == ["wrong", "too slow; mfu 0.4", "too slow; mfu 0.4"]


def test_without_a_gpu_it_fails_and_trains_nothing(tmp_path):
    result, statuses = run(tmp_path, "same-losses", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, statuses) == (1, {"packages": "passed", "gpu": "failed"})
    assert "finds no GPU" in result.stdout


@pytest.mark.parametrize(
    "change",
    [{"loss": 2.002}, {"loss": None}, {"grad_norm": 2.0}, {"grad_norm": None}, {"step": 2}],
)
def test_a_run_that_differs_from_the_reference_fails(tmp_path, checks, change):
    line = {"step": 1, "split": "train", "loss": 2.0, "grad_norm": 1.0}
    for name, own in (("reference", {}), ("near", {"loss": 2.0005}), ("far", change)):
        (tmp_path / name).write_text(json.dumps(line | own))
    assert checks.gaps(tmp_path / "near", tmp_path / "reference")["loss_gap"] == pytest.approx(5e-4)
    with pytest.raises(checks.Failed):
        checks.gaps(tmp_path / "far", tmp_path / "reference")


@pytest.mark.parametrize("change", [{"loss": 2.03}, {"loss": None}, {"grad_norm": 1.1}])
def test_a_gap_that_grows_with_the_micro_batches_fails(tmp_path, checks, change):
    line = {"step": 1, "split": "train", "loss": 2.0, "grad_norm": 1.0}
    runs = {"fp32": {}, "whole": {"loss": 2.01}, "near": {"loss": 1.985}, "far": change}
    for name, own in runs.items():
        (tmp_path / name).write_text(json.dumps(line | own))
    fp32, whole, near, far = (tmp_path / name for name in runs)
    assert checks.growth(whole, near, fp32)["loss_gap_pieces"] == pytest.approx(0.015)
    with pytest.raises(checks.Failed):
        checks.growth(whole, far, fp32)
