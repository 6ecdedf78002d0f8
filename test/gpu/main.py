"""Finds out in a few minutes whether speechlm is right on this machine's GPU."""

import argparse
import json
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

# Of the 8 minutes, the rest is for finding the GPU. A rehearsal may have few cores, and busy ones.
SECONDS = {"gpu": 440, "cpu": 1200}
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
        "names", nargs="*", metavar="NAME", help=f"a check, or either half: {', '.join(CHECKS)}"
    )
    parser.add_argument("--device", choices=["gpu", "cuda", "cpu"], default="gpu")
    arguments = parser.parse_intermixed_args()
    chosen = set()
    for name in (re.sub("[- ]", "_", name) for name in arguments.names):
        if not (found := {check for check in CHECKS if name in (check, *check.split("/"))}):
            parser.error(f"there is no check {name!r}. Choose from {', '.join(CHECKS)}.")
        chosen |= found
    return [check for check in CHECKS if check in chosen or not chosen], arguments.device == "cpu"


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


def attention(folder):
    """Results are right without FlexAttention too, but then the checks have not tried it."""
    for log in sorted(folder.glob("*.log")):
        if found := re.search("FlexAttention cannot run.*", log.read_text(errors="replace")):
            raise Skipped(f"{found[0]}; see {log}")
    return {"fallbacks": 0}


def attempt(name, check, *arguments):
    started, status, figures, detail = time.monotonic(), "passed", {}, ""
    try:
        figures = check(*arguments)
        detail = ", ".join(
            f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {value}"
            for key, value in figures.items()
        )
    except Skipped as why:
        status, detail = "skipped", str(why)
    except Failed as why:
        status, detail = "failed", str(why)
    except Exception as error:
        traceback.print_exc()
        status, detail = "failed", repr(error)
    print(f"{name}: {status}", file=sys.stderr, flush=True)
    seconds = round(time.monotonic() - started, 1)
    return {
        "name": name,
        "status": status,
        "seconds": seconds,
        "detail": detail,
        "figures": figures,
    }


def run_checks(names, device, folder):
    machine = Machine(device, folder, SECONDS["cpu" if device == "cpu" else "gpu"])
    for number in (signal.SIGINT, signal.SIGTERM):  # The table is still written.
        signal.signal(number, lambda *_: setattr(machine, "deadline", 0))
    with ThreadPoolExecutor(max(2, os.cpu_count() or 1)) as pool:
        return list(pool.map(lambda name: attempt(name, CHECKS[name], machine), names))


def report(rows, device, seconds, folder):
    output = Path(os.environ.get("OUT") or folder)
    output.mkdir(parents=True, exist_ok=True)
    passed = all(row["status"] != "failed" for row in rows)
    document = {"device": device, "passed": passed, "seconds": round(seconds), "checks": rows}
    (output / "gpu.json").write_text(json.dumps(document, indent=2) + "\n")
    # In one file, to be carried off a machine that is then given up.
    with (output / "gpu_logs.txt").open("wb") as logs:
        for log in sorted([*folder.glob("*.log"), *folder.glob("*/exp/*/log/decode.*.log")]):
            logs.write(b"\n==> %s <==\n%s" % (bytes(log), log.read_bytes()[-LOG_TAIL_BYTES:]))

    width = max(len(row["name"]) for row in rows)
    print(f"\n{'check':<{width}}  status   seconds  detail")
    for row in rows:
        print(
            f"{row['name']:<{width}}  {row['status']:<7}  {row['seconds']:>7.0f}  {row['detail']}"
        )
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
    rows, device = [attempt("packages", packages)], "cpu"
    if not rehearses:
        rows.append(attempt("gpu", gpu))
        device = rows[-1]["figures"].get("kind")
    if device is not None:
        rows += run_checks(names, device, folder)
    if device not in (None, "cpu"):
        rows.append(attempt("flex_attention", attention, folder))
    return report(rows, device, time.monotonic() - started, folder)


if __name__ == "__main__":
    sys.exit(main())
