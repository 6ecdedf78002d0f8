"""The start of speechlm.sh: check the request, save it for the stages, and tell the shell of it.

Not a public command: use a recipe's run.sh.
"""

import json
import logging
import math
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from speechlm.bin.cli import Parser, run
from speechlm.config import load_config
from speechlm.devices import computing_on
from speechlm.errors import UserError
from speechlm.formats.audio.commands import allow_commands
from speechlm.generate.settings import check_settings
from speechlm.signals import die_with_parent
from speechlm.stages import s5_train
from speechlm.stages.common import experiment, pipeline
from speechlm.stages.common.record import begun_config
from speechlm.stages.common.run import Run, count_cores

logger = logging.getLogger("speechlm.plan")

_SHELL_DESCRIPTOR = 3


def tell_shell(**variables: object) -> None:
    """Sets them in utils/stages.sh."""
    with open(_SHELL_DESCRIPTOR, "w", encoding="utf-8", errors="surrogateescape") as file:
        for name, value in variables.items():
            file.write(f"{name}={shlex.quote(str(value))}\n")


def _parse() -> Any:
    parser = Parser("plan", __doc__)
    parser.prog = "run.sh"
    parser.add_argument("--set", action="append", default=[])
    for name in (
        *("recipe", "workdir", "config", "tag", "corpus", "train_set", "valid_set", "test_sets"),
        *("stage", "stop_stage", "nj", "ngpu", "nproc", "num_nodes"),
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


def _find(name: str, *folders: Path) -> Path:
    """A relative path starts at the working directory, or else at one of `folders`."""
    options = [Path(name), *(folder / name for folder in folders)]
    return next((path for path in options if path.exists()), options[-1]).absolute()


def _build_run(arguments: Any) -> Run:
    recipe = Path(arguments.recipe).resolve()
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
        config_path=config_path,
        overrides=tuple(overrides),
    )


def _check(request: Run) -> None:
    """Stop before any work if something is wrong with the request."""
    check_settings(request.config)
    if request.last_stage >= pipeline.TRAIN:
        experiment.check_is_ours(request.experiment)
    trains = request.first_stage <= pipeline.TRAIN <= request.last_stage
    if trains and not experiment.is_finished(request.experiment):
        s5_train.check_pipeline(request)


def main() -> None:
    die_with_parent()
    arguments = _parse()
    # The defaults leave room for a user's stages before the first and after the last.
    stage: float = 0
    stop: float = 10
    if arguments.stage:
        stage = pipeline.stage_number(arguments.stage, "--stage")
    if arguments.stop_stage:
        stop = pipeline.stage_number(arguments.stop_stage, "--stop_stage")
    if stage > stop:
        raise UserError(
            f"--stage {stage} comes after --stop_stage {stop}. Did you mean --stop_stage {stage}?"
        )
    first, last = max(math.ceil(stage), 1), min(math.floor(stop), len(pipeline.STAGES))
    request = replace(_build_run(arguments), first_stage=first, last_stage=last)
    if request.config.data.allow_commands:
        allow_commands()
    _check(request)
    request = pipeline.with_earlier_tests(request)
    start = pipeline.first_outdated(request, first)
    pipeline.check_earlier(request, start)
    if first <= pipeline.TRAIN:
        with computing_on("cpu" if request.stays_on_cpu else 0):
            s5_train.check_pretrained(request)
    if start < first:
        logger.info(f"Stage {start} has been mended since it ran here, so the run starts there.")
        stage = start
    attempt = 1
    while (request.experiment / "log" / f"train.{attempt}.log").exists():
        attempt += 1
    speaks = any(use.task.speaks for use in request.workspace().test)
    tell_shell(
        run=request.save(),
        stage=stage,
        stop_stage=stop,
        up_to_date_until=pipeline.up_to_date_until(request, start),
        workdir=request.workdir,
        dumpdir=request.workdir / "dump",
        expdir=request.experiment,
        nj=request.nj,
        attempt=attempt,
        score_gpus=int(bool(request.ngpu) and speaks),
    )


if __name__ == "__main__":
    run(main)
