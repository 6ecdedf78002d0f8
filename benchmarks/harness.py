"""What the benchmarks share: corpora, cached data, peers, and runs that take turns."""

import json
import os
import random
import select
import signal
import statistics
import subprocess
import sys
import sysconfig
import time
import venv
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from speechlm.config import load_config
from speechlm.stages.common import pipeline
from speechlm.stages.common.run import Run, count_cores
from speechlm.storage import digest, staged_dir

Result = TypeVar("Result")

HERE = Path(__file__).resolve().parent
REPO = HERE.parent
CACHE = Path(os.environ.get("SPEECHLM_BENCHMARK_CACHE", HERE / ".cache")).absolute()
LHOTSE = "lhotse==1.33.0", "lilcom==1.8.2"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
SLICE_SECONDS = 0.1


@dataclass
class Options:
    """From run.py's command line."""

    corpus: Path | None = None
    rounds: int | None = None


options = Options()


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def require(condition: object, message: str) -> None:
    """Stop without a result, as when the two sides did not compute the same thing."""
    if not condition:
        sys.exit(f"error: {message}")


def find_corpus(name: str) -> Path:
    path = options.corpus or REPO.parent / "shared" / "corpora" / name
    require(path.is_dir(), f"{path} is not a folder. Name the corpus {name} with --corpus.")
    return path.resolve()


def cached(name: str, build: Callable[[Path], object], *inputs: Any) -> Path:
    """A folder that `build` fills once for these `inputs`. It is renamed when complete."""
    folder = CACHE / f"{name}-{digest(inputs)}"
    if not folder.exists():
        say(f"making {folder}, once")
        with staged_dir(folder) as partial:
            build(partial)
    return folder


def open_run(workdir: Path | str, **options: Any) -> Run:
    """Of a work folder that holds its config.yaml."""
    workdir = Path(workdir)
    config = load_config(workdir / "config.yaml", [f"data.workdir={workdir}"])
    return Run(config=config, workdir=workdir, experiment=workdir / "exp" / "default", **options)


def run_stages(workdir: Path, first: int, last: int) -> None:
    for number in range(first, last + 1):
        pipeline.execute(open_run(workdir), number)


def peer_python(*requirements: str) -> str:
    """A Python that has these packages too. It sees ours, so both sides use the same torch."""

    def install(folder: Path) -> None:
        venv.create(folder, symlinks=True)
        ours = sysconfig.get_path("purelib")
        theirs = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        (theirs / "product.pth").write_text(f"import site; site.addsitedir({ours!r})\n")
        pip = [str(folder / "bin" / "python"), "-m", "pip", "--disable-pip-version-check"]
        status = subprocess.run([*pip, "install", "--quiet", *requirements], check=False)
        require(status.returncode == 0, f"pip could not install {' '.join(requirements)}.")

    return str(cached("peer", install, requirements, sys.prefix) / "bin" / "python")


def alternate(sides: Mapping[str, Callable[[], Result]], rounds: int) -> dict[str, list[Result]]:
    """Run the sides in turn, each round backwards to the last, so that drift favours none."""
    results: dict[str, list[Result]] = {name: [] for name in sides}
    rounds = options.rounds or rounds
    for number in range(rounds):
        say(f"round {number + 1} of {rounds}")
        for name in reversed(list(sides)) if number % 2 else sides:
            results[name].append(sides[name]())
    return results


def medians(runs: list[dict[str, Any]]) -> dict[str, float]:
    """Of each number that the runs gave."""
    numbers = [key for key, value in runs[0].items() if isinstance(value, int | float)]
    return {key: statistics.median(run[key] for run in runs) for key in numbers}


def compare_times(ours: Mapping[str, float], peer: Mapping[str, float]) -> dict[str, float]:
    """From two readings of a `Stopwatch`."""
    return {
        "ours": ours["seconds"],
        "peer": peer["seconds"],
        "ratio": peer["seconds"] / ours["seconds"],
        "cpu_ratio": peer["cpu_seconds"] / ours["cpu_seconds"],
    }


class Stopwatch:
    """CPU time includes that of the child processes that have ended."""

    def __init__(self) -> None:
        self._wall, self._cpu = time.perf_counter(), self._cpu_seconds()

    @staticmethod
    def _cpu_seconds() -> float:
        times = os.times()
        return time.process_time() + times.children_user + times.children_system

    def read(self) -> dict[str, float]:
        wall, cpu = time.perf_counter() - self._wall, self._cpu_seconds() - self._cpu
        return {"seconds": wall, "cpu_seconds": cpu}


def in_new_process(
    function: Callable[..., Any], *arguments: object, python: str = sys.executable
) -> Any:
    """Call a benchmark's function in a new Python with one thread, passing JSON both ways."""
    return _result(function, _start(function, *arguments, python=python))


def _start(function: Callable[..., Any], *arguments: object, python: str = sys.executable) -> Any:
    script = f"""
import json, os, sys
result = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
sys.path.insert(0, {str(HERE)!r})
from {function.__module__} import {function.__name__} as function
with result:
    json.dump(function(*json.loads(sys.argv[1])), result)
"""
    command = [python, "-c", script, json.dumps(arguments, default=str)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | ONE_THREAD)


def _result(function: Callable[..., Any], process: Any) -> Any:
    output, _ = process.communicate()
    require(process.returncode == 0, f"{function.__name__} failed; its words are above.")
    return json.loads(output)


def in_slices(
    function: Callable[..., Any], sides: Mapping[str, tuple], rounds: int
) -> dict[str, list[Any]]:
    """Like `alternate`, but in new processes that take turns of 0.1 s from their `wait_for_turn`.

    A machine's speed drifts by a tenth within seconds. So it is the same for all, and `seconds`,
    the sum of a side's turns, can tell differences of a per cent.
    """
    found = [_round_in_slices(function, sides) for _ in range(options.rounds or rounds)]
    return {name: [one[name] for one in found] for name in sides}


def _round_in_slices(function: Callable[..., Any], sides: Mapping[str, tuple]) -> dict[str, Any]:
    processes = {name: _start(function, *arguments) for name, arguments in sides.items()}
    seconds, results = dict.fromkeys(sides, 0.0), {}
    stopped_or_ended = os.WSTOPPED | os.WEXITED | os.WNOWAIT
    for process in processes.values():
        os.waitid(os.P_PID, process.pid, stopped_or_ended)
    while left := [name for name in sides if name not in results]:
        for name in random.sample(left, len(left)):
            process, watch = processes[name], time.perf_counter()
            process.send_signal(signal.SIGCONT)
            has_ended = select.select([process.stdout], [], [], SLICE_SECONDS)[0]
            if not has_ended:
                os.kill(process.pid, signal.SIGSTOP)
                os.waitid(os.P_PID, process.pid, stopped_or_ended)
            seconds[name] += time.perf_counter() - watch
            if has_ended:
                results[name] = _result(function, process) | {"seconds": seconds[name]}
    return results


def wait_for_turn() -> None:
    signal.raise_signal(signal.SIGSTOP)


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(rounded, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value


def hardware() -> str:
    import cpuinfo  # DeepSpeed installs it.

    return f"{count_cores()} core(s) of {cpuinfo.get_cpu_info().get('brand_raw', 'unknown')}"
