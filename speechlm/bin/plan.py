"""The start of speechlm.sh: check the request, save it for the stages, and tell the shell of it.

Not a public command: use a recipe's run.sh.
"""

import json
import logging
import math
import re
import shlex
from argparse import ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from speechlm.bin.cli import Parser, at_least, resolved, run
from speechlm.devices import computing_on
from speechlm.errors import UserError, suggest
from speechlm.formats.audio.locations import is_url
from speechlm.generate.settings import check_settings
from speechlm.signals import die_with_parent
from speechlm.stages import s5_train
from speechlm.stages.common import experiment, pipeline, recall
from speechlm.stages.common.pipeline import STAGES
from speechlm.stages.common.record import has_begun
from speechlm.stages.common.run import Run, count_cores
from speechlm.stages.s1_prepare.sources import fetch_remote
from speechlm.storage import forbid_writing, found_in

logger = logging.getLogger("speechlm.plan")

_SHELL_DESCRIPTOR = 3
_BEFORE_PACKING = 8.999
_KEPT_AS_GIVEN = "recipe", "local_data_opts", "nj", "ngpu", "nproc", "num_nodes"


def tell_shell(**variables: object) -> None:
    """Sets them in utils/stages.sh."""
    with open(_SHELL_DESCRIPTOR, "w", encoding="utf-8", errors="surrogateescape") as file:
        for name, value in variables.items():
            file.write(f"{name}={shlex.quote(str(value))}\n")


def _parse() -> Any:
    """utils/stages.sh has checked the options' names, and passes on those that were given."""
    parser = Parser("plan", __doc__)
    parser.prog, parser.usage = "run.sh", "run.sh [options]; see --help"
    for name in "corpus", "config", "tag", "decode_tag", "train_set", "valid_set":
        parser.add_argument(f"--{name}")
    for name in "recipe", "workdir":
        parser.add_argument(f"--{name}", type=resolved)
    # The defaults leave room for a user's stages before the first and after the last.
    parser.add_argument("--stage", type=_stage_number, default=0)
    parser.add_argument("--stop_stage", type=_stage_number, default=10)
    parser.add_argument("--test_sets", type=str.split)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--nj", type=at_least(1), default=min(count_cores(), 32))
    parser.add_argument("--ngpu", type=at_least(0))
    parser.add_argument("--nproc", type=at_least(1))
    parser.add_argument("--num_nodes", type=at_least(1), default=1)
    parser.add_argument("--local_data_opts", default="")
    for name in "allow_commands", "dry_run":
        parser.add_argument(f"--{name}", choices=["true", "false"])
    arguments = parser.parse()
    if (stage := arguments.stage) > (stop := arguments.stop_stage):
        raise UserError(
            f"--stage {stage} comes after --stop_stage {stop}. Did you mean --stop_stage {stage}?"
        )
    if arguments.ngpu and arguments.nproc:
        raise UserError("give --ngpu for ranks on accelerators or --nproc for CPU ranks, not both.")
    if arguments.decode_tag is not None:
        if not re.fullmatch(r"\w[\w.+=@,-]{0,99}", arguments.decode_tag):
            raise UserError(
                f"--decode_tag {arguments.decode_tag!r} names a folder, so use letters, digits, "
                "_, - and ., as in beam4."
            )
        if stage >= _BEFORE_PACKING:
            raise UserError("stage 9 packs the experiment's own results. Leave --decode_tag out.")
        arguments.stop_stage = min(stop, _BEFORE_PACKING)
    return arguments


def _stage_number(value: str) -> float:
    """A stage of the user's own has a number in between, such as 1.5."""
    name = value.replace("-", "_")
    if name in STAGES:
        return STAGES.index(name) + 1
    if re.fullmatch(r"[1-9]|[0-9]\.[0-9]+", value):
        return json.loads(value)
    if value.isdecimal():
        raise ArgumentTypeError(f"the stages are 1 to 9. Did you mean {min(int(value), 9) or 1}?")
    raise ArgumentTypeError(f"there is no stage {value}. {suggest(name, STAGES)}")


def _corpus(arguments: Any, workdir: Path) -> Path | None:
    """For a URL, the place of its copy, which only a run of stage 1 brings up to date."""
    if not (name := arguments.corpus) or not is_url(name):
        return name and resolved(name)
    from speechlm.formats.remote import located, place_of

    fetches = arguments.stage <= 1 <= arguments.stop_stage and arguments.dry_run != "true"
    return (located if fetches else place_of)(name, workdir / "downloads")


def _build_run(arguments: Any) -> Run:
    recipe, workdir = arguments.recipe, arguments.workdir or arguments.recipe
    given = (name := arguments.config) and (found_in(name, recipe) or recipe / name).absolute()
    usual = recipe / "conf/default.yaml"
    sets = {name: getattr(arguments, name) for name in ("train_set", "valid_set", "test_sets")}
    overrides = [f"data.{name}={value!r}" for name, value in sets.items() if value]
    overrides += arguments.set + ["data.allow_commands=true"] * (arguments.allow_commands == "true")
    tag = arguments.tag or (given or usual).stem
    if "/" in tag or tag.startswith("."):
        raise UserError(f"--tag {tag!r} names a folder under exp/: no slash, and no leading dot.")
    options = {name: getattr(arguments, name) for name in _KEPT_AS_GIVEN}
    options["first_stage"] = max(math.ceil(arguments.stage), 1)
    options["last_stage"] = min(math.floor(arguments.stop_stage), len(STAGES))
    options["corpus"] = _corpus(arguments, workdir)
    options["decode_tag"], folder = arguments.decode_tag, workdir / "exp" / tag

    def build(path: Path, earlier: Sequence[str]) -> Run:
        return Run.from_config(path, [*earlier, *overrides], workdir, folder, **options)

    if (arguments.stage > pipeline.TRAIN or arguments.decode_tag) and has_begun(folder):
        experiment.check_is_ours(folder)
        request = recall.recalled(build, workdir, folder, given, usual)
    else:
        request = build(given or usual, [])
    is_told = given or any(one.strip().startswith("decode") for one in arguments.set)
    if request.decode_tag and not is_told and (again := recall.tag_overrides(request)):
        assert request.config_path is not None
        earlier = request.overrides[: len(request.overrides) - len(overrides)]
        request = build(request.config_path, [*earlier, *again])
    return request


def _trains(request: Run) -> bool:
    return request.first_stage <= pipeline.TRAIN <= request.last_stage


def _check(request: Run) -> None:
    """Stop before any work if something is wrong with the request."""
    check_settings(request.config)
    if request.last_stage >= pipeline.TRAIN:
        experiment.check_is_ours(request.experiment)
    if request.decode_tag:
        recall.check_tag_is_ours(request)
    if _trains(request) and not experiment.is_finished(request.experiment):
        s5_train.check_before_queue(request)


def main() -> None:
    die_with_parent()
    arguments = _parse()
    request = _build_run(arguments)
    first, is_dry = request.first_stage, arguments.dry_run == "true"
    if is_dry:
        forbid_writing(*(request.workdir / name for name in ("data", "dump", "exp")))
    request.give_consent()
    _check(request)
    request = pipeline.with_earlier_tests(request)
    start = pipeline.first_outdated(request, first)
    pipeline.check_earlier(request, start)
    if first <= pipeline.TRAIN:
        with computing_on("cpu" if request.stays_on_cpu else 0):
            s5_train.check_pretrained(request)
    if start < first:
        logger.info(f"Stage {start} has been mended since it ran here, so the run starts there.")
    if is_dry:
        from speechlm.stages.dry_run import DryRun

        print("\n".join(DryRun(request, start).report()))
        return
    if start <= 1 <= request.last_stage:
        fetch_remote(request)
    if _trains(request):
        recall.remember(request)
    attempt = 1
    while (request.experiment / "log" / f"train.{attempt}.log").exists():
        attempt += 1
    speaks = any(use.task.speaks for use in request.workspace().test)
    tell_shell(
        run=request.save(),
        stage=start if start < first else arguments.stage,
        stop_stage=arguments.stop_stage,
        up_to_date_until=pipeline.up_to_date_until(request, start),
        workdir=request.workdir,
        dumpdir=request.workdir / "dump",
        expdir=request.experiment,
        resultdir=request.results,
        nj=request.nj,
        attempt=attempt,
        score_gpus=int(bool(request.ngpu) and speaks),
    )


if __name__ == "__main__":
    run(main)
