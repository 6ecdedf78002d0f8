"""What egs/TEMPLATE/speechlm.sh calls: `run`. A job of a stage calls that stage by name.

Not a public command: use a recipe's run.sh.
"""

import json
import logging
import signal
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from speechlm.bin.cli import Parser, add_log_handler, run
from speechlm.config import load_config
from speechlm.devices import computing_on
from speechlm.errors import UserError
from speechlm.formats.audio.commands import allow_commands
from speechlm.signals import EXIT_STOPPED, STOP_SIGNALS, die_with_parent
from speechlm.stages.common import experiment, pipeline
from speechlm.stages.common.jobs import Stopped, call_in_fork, stays_on_cpu
from speechlm.stages.common.record import begun_config
from speechlm.stages.common.run import Run, count_cores

logger = logging.getLogger("speechlm.stage")


def _parse() -> Any:
    parser = Parser("stage", __doc__)
    parser.prog = "run.sh"
    parser.add_argument("action", choices=["run", *pipeline.STAGES])
    parser.add_argument("--set", action="append", default=[])
    for name in (
        *("recipe", "workdir", "config", "tag", "corpus", "train_cmd", "cuda_cmd", "decode_cmd"),
        *("train_set", "valid_set", "test_sets", "stage", "stop_stage"),
        *("nj", "ngpu", "nproc", "num_nodes", "job"),
    ):
        parser.add_argument(f"--{name}")
    parser.add_argument("--local_data_opts", default="")
    parser.add_argument("--allow_commands", choices=["true", "false"])
    return parser.parse()


def _count(arguments: Any, name: str, least: int = 1) -> int | None:
    if (value := getattr(arguments, name)) is None:
        return None
    if not value.isdecimal() or int(value) < least:
        raise UserError(f"--{name} is {value!r}; it must be a whole number, {least} or more.")
    return int(value)


def _find(name: str, *folders: Path | None) -> Path:
    """A relative path starts at the working directory, or else at one of `folders`."""
    options = [Path(name), *(folder / name for folder in folders if folder)]
    return next((path for path in options if path.exists()), options[-1]).absolute()


def _build_run(arguments: Any) -> Run:
    recipe = arguments.recipe and Path(arguments.recipe).resolve()
    workdir = Path(arguments.workdir or recipe).expanduser().resolve()
    config_path = (
        _find(arguments.config, recipe) if arguments.config else recipe / "conf/default.yaml"
    )
    sets = {name: getattr(arguments, name) for name in ("train_set", "valid_set", "test_sets")}
    sets["test_sets"] = sets["test_sets"] and sets["test_sets"].split()
    overrides = [f"data.{name}={value!r}" for name, value in sets.items() if value]
    overrides += arguments.set
    tag = arguments.tag or config_path.stem
    if "/" in tag or tag.startswith("."):
        raise UserError(f"--tag {tag!r} names a folder under exp/: no slash, and no leading dot.")
    local = [f"data.workdir={json.dumps(str(workdir), ensure_ascii=False)}"]
    local += ["data.allow_commands=true"] * (arguments.allow_commands == "true")
    config = load_config(
        config_path, overrides + local, begun=lambda: begun_config(workdir / "exp" / tag)
    )
    if config.train.deepspeed_config:
        found = _find(config.train.deepspeed_config, config_path.parent, recipe)
        config = replace(config, train=replace(config.train, deepspeed_config=str(found)))
    if _count(arguments, "ngpu", 0) and arguments.nproc:
        raise UserError("give --ngpu for ranks on accelerators or --nproc for CPU ranks, not both.")
    return Run(
        config=config,
        workdir=workdir,
        experiment=workdir / "exp" / tag,
        recipe=recipe,
        corpus=Path(arguments.corpus).expanduser().resolve() if arguments.corpus else None,
        local_data_opts=arguments.local_data_opts,
        nj=_count(arguments, "nj") or min(count_cores(), 32),
        ngpu=_count(arguments, "ngpu", 0),
        nproc=_count(arguments, "nproc"),
        num_nodes=_count(arguments, "num_nodes") or 1,
        train_cmd=arguments.train_cmd,
        cuda_cmd=arguments.cuda_cmd,
        decode_cmd=arguments.decode_cmd,
        config_path=config_path,
        overrides=tuple(overrides),
    )


def _check(request: Run, first: int, last: int) -> None:
    """Stop before any work if something is wrong with the request."""
    from speechlm.generate.settings import check_settings as check_decoding
    from speechlm.scoring.settings import check_settings

    if first > last:
        raise UserError(
            f"--stage {first} comes after --stop_stage {last}. Did you mean --stop_stage {first}?"
        )
    metrics = [metric for use in request.workspace().test for metric in use.task.metrics]
    check_settings(request.config.score, metrics)
    check_decoding(request.config)
    if last >= pipeline.TRAIN:
        experiment.check_is_ours(request.experiment)
    if first <= pipeline.TRAIN <= last and not experiment.is_finished(request.experiment):
        pipeline.module(pipeline.TRAIN).check_pipeline(request)


def _check_model(request: Run) -> int:
    pipeline.module(pipeline.TRAIN).check_pretrained(request)
    return 0


def _execute(request: Run, number: int) -> int:
    name = pipeline.STAGES[number - 1]
    folder = request.workdir / "dump" if number < pipeline.TRAIN else request.experiment
    log = folder / "log" / f"stage{number}_{name}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    add_log_handler(logging.FileHandler(log, encoding="utf-8", errors="backslashreplace"))
    logger.info(f"{time.strftime('%H:%M:%S')} Stage {number}: {name}")
    try:
        pipeline.execute(request, number)
    except (Stopped, KeyboardInterrupt):
        logger.info(f"Stage {number} ({name}) was stopped. The same command continues it.")
        return EXIT_STOPPED
    except Exception as error:
        is_mendable = isinstance(error, UserError | OSError)
        logger.error(error, exc_info=not is_mendable)
        logger.info(f"Stage {number} ({name}) failed. Its log is {log}")
        return 2 if is_mendable else 1
    return 0


def _run_stages(request: Run, first: int, last: int) -> int:
    _check(request, first, last)
    request = pipeline.with_earlier_tests(request)
    start = pipeline.first_outdated(request, first)
    pipeline.check_earlier(request, start)
    # In a fork, since neither torch's threads nor a device's driver would survive the next one.
    if first <= pipeline.TRAIN and (status := call_in_fork(partial(_check_model, request))):
        return status
    if start < first:
        logger.info(f"Stage {start} has been mended since it ran here, so the run starts there.")
    for number in range(start, last + 1):
        if number == pipeline.TRAIN < first:  # Training starts only when it is asked for.
            pipeline.check_earlier(request, number + 1, start=number)
        pipeline.module(number)  # Imported here, so that later stages need not do it again.
        if status := call_in_fork(partial(_execute, request, number)):
            return status
    sys.stdout.writelines(f"{line}\n" for line in pipeline.summary(request, last))
    return 0


def main() -> int:
    arguments = _parse()
    if arguments.action != "run":
        die_with_parent()
    first = pipeline.stage_number(arguments.stage or "1", "--stage")
    last = pipeline.stage_number(arguments.stop_stage or pipeline.STAGES[-1], "--stop_stage")
    request = _build_run(arguments)
    if request.config.data.allow_commands:
        allow_commands()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    job = (_count(arguments, "job") or 1) - 1
    with computing_on("cpu" if stays_on_cpu(request) else job):
        if arguments.action == "run":
            try:
                return _run_stages(request, first, last)
            except KeyboardInterrupt:
                return EXIT_STOPPED
        pipeline.module(pipeline.stage_number(arguments.action, "action")).job(
            request, job, request.nj
        )
    return 0


if __name__ == "__main__":
    run(main)
