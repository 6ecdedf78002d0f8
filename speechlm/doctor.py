"""Checks of an installation. torch runs only in other processes, since it may be what is broken."""

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import Any, Literal, NamedTuple

import psutil
from packaging.requirements import Requirement

from speechlm import extras

PRECISIONS = "fp32", "bf16", "fp16"
SHOWN_PACKAGES = "torch", "deepspeed", "transformers", "numpy"
TORCH_BUILDS = "install the build of torch that pytorch.org gives for it"
NO_ANSWER = "no answer"
LOOPBACK = "Set GLOO_SOCKET_IFNAME=lo, and let any firewall pass connections on that interface."


class Finding(NamedTuple):
    status: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
    remedy: str = ""


def examine(timeout_seconds: float) -> Iterator[Finding]:
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield Finding("ok", "speechlm", f"{metadata.version('speechlm')}, with {python}")
    yield from _packages()
    yield from map(_extra, extras.PURPOSES)
    yield _audio()
    if bash := shutil.which("bash"):
        yield Finding("ok", "bash", bash)
    else:
        yield Finding("FAIL", "bash", "not on PATH", "Recipes need it. Install your system's bash.")
    yield from _training(timeout_seconds)


def _unmet(requirement: Requirement) -> str | None:
    try:
        found = metadata.version(requirement.name)
    except metadata.PackageNotFoundError:
        return f"{requirement.name} is not installed"
    if requirement.specifier.contains(found, prereleases=True):
        return None
    return f"{requirement.name} is {found}, not {requirement.specifier}"


def _packages() -> Iterator[Finding]:
    unmet = {need: cause for need in extras.requirements() if (cause := _unmet(need))}
    for need, cause in unmet.items():
        yield Finding("FAIL", "packages", cause, f"Run `{extras.pip_install(str(need))}`.")
    if not unmet:
        versions = (f"{name} {metadata.version(name)}" for name in SHOWN_PACKAGES)
        yield Finding("ok", "packages", ", ".join(versions))


def _extra(name: str) -> Finding:
    if any(map(_unmet, extras.requirements(name))):
        text = f"not installed; only for {extras.PURPOSES[name]}"
        return Finding("note", f"extra {name}", text, extras.remedy(name))
    return Finding("ok", f"extra {name}", "installed")


def _audio() -> Finding:
    remedy = f"Run `{extras.pip_install('--force-reinstall', '--no-deps', 'soundfile')}`."
    try:
        import soundfile
    except (ImportError, OSError) as error:
        return Finding("FAIL", "audio", f"soundfile cannot be loaded: {error}", remedy)
    library = f"libsndfile {soundfile.__libsndfile_version__}"
    if missing := {"WAV", "FLAC", "MP3", "OGG", "NIST"} - soundfile.available_formats().keys():
        return Finding("FAIL", "audio", f"{library} lacks {', '.join(sorted(missing))}", remedy)
    return Finding("ok", "audio", library)


def _training(timeout_seconds: float) -> Iterator[Finding]:
    found, failure = _smoke_test([], PRECISIONS, timeout_seconds, {})
    accelerators = found.get("accelerators", [])
    if accelerators:
        yield Finding("ok", "devices", ", ".join(accelerators))
    elif found:
        memory = psutil.virtual_memory().total / 2**30
        text = f"no accelerator; {psutil.cpu_count()} CPU cores, {memory:.0f} GiB"
        yield Finding("note", "devices", text, f"If this machine has one, {TORCH_BUILDS}.")
    if usable := [name for name in PRECISIONS if name in found]:
        yield Finding("ok", "precisions", ", ".join(usable))
    if failure:
        yield Finding("FAIL", "one rank", failure, _one_rank_remedy(failure, usable))
    if usable:
        yield _two_ranks(len(accelerators) >= 2, timeout_seconds)


def _one_rank_remedy(failure: str, usable_precisions: list[str]) -> str:
    if failure.startswith(NO_ANSWER):
        return f"On a slow or busy machine, raise --timeout. If it hangs: {LOOPBACK}"
    if usable_precisions:
        return f"Set train.precision to {' or '.join(usable_precisions)}."
    if "gloo" in failure.lower():
        return LOOPBACK
    deepspeed = next(str(need) for need in extras.requirements() if need.name == "deepspeed")
    return (
        f"Run `{extras.pip_install('--force-reinstall', '--no-deps', deepspeed)}`. If the "
        f"message is about torch or a device, {TORCH_BUILDS}."
    )


def _two_ranks(on_accelerators: bool, timeout_seconds: float) -> Finding:
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {} if on_accelerators else {"DS_ACCELERATOR": "cpu"}
    if failure := _smoke_test(torchrun, ("fp32",), timeout_seconds, environment)[1]:
        remedy = LOOPBACK
        if on_accelerators:
            remedy += " NCCL_DEBUG=INFO shows what goes wrong between the devices."
        return Finding("FAIL", "two ranks", failure, remedy)
    place = "two accelerators" if on_accelerators else "the CPU"
    return Finding("ok", "two ranks", f"a ZeRO-2 step on {place} gave the right gradient")


def _smoke_test(
    launcher: list[str],
    precisions: tuple[str, ...],
    timeout_seconds: float,
    environment: dict[str, str],
) -> tuple[dict[str, Any], str | None]:
    """What it found, and why it failed, if it did."""
    command = [sys.executable, *launcher, "-m", "speechlm.train.deepspeed.smoke_test", *precisions]
    try:
        # On a time-out this kills torchrun, and its ranks die with their parent.
        done = subprocess.run(
            command,
            capture_output=True,
            timeout=timeout_seconds,
            env=os.environ | environment,
            check=False,
        )
        output, failure = done.stdout, _cause(done) if done.returncode else None
    except subprocess.TimeoutExpired as error:
        output, failure = error.stdout or b"", f"{NO_ANSWER} in {timeout_seconds:g} s (--timeout)"
    found: dict[str, Any] = {}
    for line in output.splitlines():
        with suppress(ValueError, TypeError):  # Libraries print there too.
            found |= json.loads(line)
    return found, failure


def _cause(done: subprocess.CompletedProcess[bytes]) -> str:
    """A rank's last exception, which torchrun follows with one of its own."""
    lines = done.stderr.decode(errors="replace").splitlines()
    errors = [line for line in lines if "Error: " in line and "ChildFailedError" not in line]
    return errors[-1].strip() if errors else f"it ended with status {done.returncode}"
