"""Finds out in a few minutes whether speechlm is right, and fast, on this machine's GPU."""

import argparse
import json
import multiprocessing
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from checks import CHECKS
from machine import Failed, Machine, Skipped
from timings import TIMINGS

NAMES = [*TIMINGS, *CHECKS]
# Of the 8 minutes, the rest is for the table. A rehearsal may have few cores, and busy ones.
SECONDS = {"gpu": 470, "cpu": 1200}
# Of that time, this share is kept for the timings, whatever the checks before them do.
TIMINGS_SHARE = 0.2
FALLBACK = ".*(cannot run here, so|training without compiling|reads values back).*"
LOG_TAIL_BYTES = 100_000
FIND_GPU = """
import torch
kind = torch.accelerator.current_accelerator(check_available=True)
if kind is None:
    raise SystemExit(f"torch {torch.__version__} finds no GPU; --device cpu rehearses without one")
print(kind.type, torch.get_device_module(kind).get_device_name(0))
"""


def parse():
    parser = argparse.ArgumentParser("test/gpu/run.sh", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"a check, or either half: {', '.join(NAMES)}"
    )
    parser.add_argument("--device", choices=["gpu", "cuda", "cpu"], default="gpu")
    arguments = parser.parse_intermixed_args()
    chosen = set()
    for name in (re.sub("[- ]", "_", name) for name in arguments.names):
        if not (found := {check for check in NAMES if name in (check, *check.split("/"))}):
            parser.error(f"there is no check {name!r}. Choose from {', '.join(NAMES)}.")
        chosen |= found
    return [check for check in NAMES if check in chosen or not chosen], arguments.device == "cpu"


def packages():
    """A machine with no network may lack some. A check that needs one of them fails by itself."""
    from speechlm.extras import requirements

    versions, missing = {}, []
    for need in requirements():
        try:
            versions[need.name] = metadata.version(need.name)
        except metadata.PackageNotFoundError:
            missing.append(need.name)
    shown = {"python": platform.python_version()}
    for name in ("torch", "transformers", "deepspeed"):
        if name in missing:
            raise Failed(f"not installed: {', '.join(missing)}")
        shown[name] = versions[name]
    return shown | ({"without": " ".join(missing)} if missing else {})


def gpu():
    found = subprocess.run(
        [sys.executable, "-c", FIND_GPU], capture_output=True, text=True, timeout=120, check=False
    )
    if found.returncode:
        raise Failed(found.stderr.strip().rpartition("\n")[2])
    kind, _, name = found.stdout.splitlines()[-1].partition(" ")
    return {"kind": kind, "name": name}


def fallbacks(folder):
    """Results are right without the fast path too, but then the checks have not tried it."""
    for log in sorted(folder.glob("*.log")):
        if found := re.search(FALLBACK, log.read_text(errors="replace")):
            raise Failed(f"{found[0]}; see {log}")


class Row:
    """A line of the table. Its work may come in several pieces, until one fails."""

    def __init__(self, name):
        self.name, self.status, self.seconds, self.why, self.figures = name, "passed", 0.0, "", {}

    def attempt(self, work, *arguments):
        started = time.monotonic()
        try:
            self.figures |= work(*arguments) or {}
        except Skipped as why:
            self.status, self.why = "skipped", str(why)
        except Failed as why:
            self.status, self.why = "failed", str(why)
        except Exception as error:
            traceback.print_exc()
            self.status, self.why = "failed", repr(error)
        self.seconds = round(self.seconds + time.monotonic() - started, 1)
        return self

    def detail(self):
        figures = ", ".join(
            f"{key} {value:.{3 if value < 1000 else 7}g}"
            if isinstance(value, float)
            else f"{key} {value}"
            for key, value in self.figures.items()
        )
        return "; ".join(filter(None, [self.why, figures]))


def run_checks(names, machine):
    checks = {name: CHECKS[name] for name in names if name in CHECKS}
    timings = {name: TIMINGS[name](machine) for name in names if name in TIMINGS}
    rows, end = {name: Row(name) for name in [*checks, *timings]}, machine.deadline
    if checks and timings:
        machine.deadline -= TIMINGS_SHARE * (end - time.monotonic())

    def get_ready(timing):
        for process in next(timing):
            process.wait_until_ready()

    def measure(row, timing):
        for figures in timing:  # One that misses its target keeps them.
            row.figures |= figures

    def attempt(name, *work):
        print(f"{name}: {rows[name].attempt(*work).status}", file=sys.stderr, flush=True)

    with ThreadPoolExecutor(max(2, os.cpu_count() or 1)) as pool:
        for name, timing in timings.items():
            pool.submit(rows[name].attempt, get_ready, timing)
        for name, check in checks.items():
            pool.submit(attempt, name, check, machine)
    machine.deadline = end
    for name, timing in timings.items():
        attempt(name, measure, rows[name], timing)
    for process in multiprocessing.active_children():  # Those of a failed timing still wait.
        process.kill()
    return list(rows.values())


def report(rows, device, seconds, folder):
    output = Path(os.environ.get("OUT") or folder)
    output.mkdir(parents=True, exist_ok=True)
    passed = all(row.status != "failed" for row in rows)
    document = {"device": device, "passed": passed, "seconds": round(seconds)}
    document["checks"] = list(map(vars, rows))
    (output / "gpu.json").write_text(json.dumps(document, indent=2) + "\n")
    # In one file, to be carried off a machine that is then given up.
    with (output / "gpu_logs.txt").open("wb") as logs:
        for log in sorted([*folder.glob("*.log"), *folder.glob("*/exp/*/log/decode.*.log")]):
            logs.write(b"\n==> %s <==\n%s" % (bytes(log), log.read_bytes()[-LOG_TAIL_BYTES:]))

    width = max(len(row.name) for row in rows)
    print(f"\n{'check':<{width}}  status   seconds  detail")
    for row in rows:
        print(f"{row.name:<{width}}  {row.status:<7}  {row.seconds:>7.0f}  {row.detail()}")
    if device == "cpu":
        print("A rehearsal at a tiny size, with the CPU in the GPU's place.")
    print(
        f"{'Passed' if passed else 'FAILED'} in {seconds:.0f} s. Written to {output / 'gpu.json'}"
    )
    return int(not passed)


def main():
    names, rehearses = parse()
    started, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="speechlm-gpu-checks."))
    print(f"Working in {folder}", file=sys.stderr, flush=True)
    rows, device, name = [Row("packages").attempt(packages)], "cpu", "cpu"
    if not rehearses:
        rows.append(Row("gpu").attempt(gpu))
        device, name = map(rows[-1].figures.get, ("kind", "name"))
    if device is not None:
        machine = Machine(device, name, folder, started + SECONDS["cpu" if rehearses else "gpu"])
        for number in (signal.SIGINT, signal.SIGTERM):  # The table is still written.
            signal.signal(number, lambda *_: setattr(machine, "is_stopped", True))
        rows += run_checks(names, machine)
        rows.append(Row("fallbacks").attempt(fallbacks, folder))
    return report(rows, device, time.monotonic() - started, folder)


if __name__ == "__main__":
    sys.exit(main())
