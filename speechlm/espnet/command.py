"""ESPnet's options of `speechlm train`. Given specifiers, it prepares and tokenizes the data."""

import json
import os
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from speechlm.config import Config
from speechlm.config.loading import build_config
from speechlm.config.merging import merge, read_with_bases
from speechlm.config.schema import KeyPath, flattened
from speechlm.errors import UserError, reworded
from speechlm.espnet.specifiers import TASK_CHANGES, data_section, dataset_files, parse_specifiers
from speechlm.espnet.training_config import MARKS, Translation
from speechlm.formats.prepare import prepare
from speechlm.models.folder import ModelFolder
from speechlm.stages.common import experiment, pipeline
from speechlm.stages.common.extension import with_extension
from speechlm.stages.common.record import CONFIG, begun_config
from speechlm.stages.common.run import Run, count_cores
from speechlm.stages.s5_train import check_pretrained
from speechlm.stages.s5_train.rank import is_leader
from speechlm.storage import digest, write_json
from speechlm.train.checkpoints import Checkpoints


def add_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("ESPnet's options (see docs/espnet.md)")
    for split in "train", "valid":
        for kind in "unregistered", "registered":
            group.add_argument(f"--{split}-{kind}-specifier", action="append", default=[])
    group.add_argument("--stats-dir", help="not needed: lengths are in the token index")
    group.add_argument("--save-loader-state", action="store_true", help="not needed")
    group.add_argument("--resume-path", type=Path, help="an exported model to start from")
    levels = ["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]
    group.add_argument("--log-level", type=str.upper, choices=levels, default="INFO")
    group.add_argument("--wandb-mode", choices=["online", "offline", "disabled"])
    group.add_argument("--wandb-project")
    group.add_argument("--wandb-name")
    group.add_argument("--wandb-tags", nargs="+")
    group.add_argument("--local_rank")


def as_overrides(args: Namespace) -> list[str]:
    """Those of the options that are settings here."""
    values = {name: value for name, value in vars(args).items() if name.startswith("wandb_")}
    if (source := args.resume_path) and not _is_where_it_resumes(source.resolve(), args.output_dir):
        with reworded("--resume-path: ", " ESPnet's weights cannot be loaded."):
            folder = ModelFolder.open(source).directory
        values["init_from"] = str((source if source.is_file() else folder).resolve())
    return [f"train.{name}={json.dumps(value)}" for name, value in values.items() if value]


def _is_where_it_resumes(source: Path, output: Path) -> bool:
    """A run resumes from its newest checkpoint without being told, and from no other."""
    checkpoints = Checkpoints(output / "checkpoints")
    saved = [checkpoints.path(step).resolve() for step in checkpoints.steps()]
    if source in saved[:-1]:
        raise UserError(
            f"--resume-path is {source}, but the run has got to {saved[-1].name}. Leave the option "
            "out to go on from there, or move the later checkpoints away."
        )
    return source.exists() and source in (output, checkpoints.directory.resolve(), *saved)


def has_specifiers(args: Namespace) -> bool:
    return any(value for name, value in vars(args).items() if name.endswith("_specifier"))


def is_espnet_config(path: Path) -> bool:
    return not read_with_bases(path, {}).keys().isdisjoint(MARKS)


def espnet_run(args: Namespace, overrides: list[str]) -> Run:
    """The config may be ESPnet's or speechlm's. Only rank 0 writes."""
    path, output, workdir = args.train_config, args.output_dir, args.workdir or args.output_dir
    train = parse_specifiers(args.train_unregistered_specifier, args.train_registered_specifier)
    valid = parse_specifiers(args.valid_unregistered_specifier, args.valid_registered_specifier)
    data, rest = data_section(train, valid) | {"workdir": str(workdir)}, {}

    def build(plain: dict[str, Any], places: dict[KeyPath, str]) -> Config:
        plain = merge(merge({"tasks": TASK_CHANGES}, plain), {"data": data})
        config = build_config(plain, places, overrides, path, begun=lambda: begun_config(output))
        return with_extension(config, output)

    if is_espnet_config(path):
        translation = _translate(path, output)
        if rest := translation.deepspeed_rest:
            translation.set("train.deepspeed_config", str(_rest_path(output, rest)))
        is_pretrained = build(translation.plain, translation.places).model.pretrained is not None
        translation.set("train.freeze", translation.freeze(is_pretrained) or None)
        config = build(translation.plain, translation.places)
    else:
        places: dict[KeyPath, str] = {}
        config = build(read_with_bases(path, places), places)
    run = Run(config=config, workdir=workdir, experiment=output, nj=count_cores())
    # The data is compared later, once it has been prepared.
    if changes := [one for one in run.workspace().changes if not one.startswith("data/")]:
        raise UserError(
            f"{output} was trained with other settings, and is left as it is:\n  "
            + "\n  ".join(changes)
            + f"\nTrain a new experiment in another --output-dir.{_how_to_go_on(output)}"
        )
    run.give_consent()
    files = dataset_files([*train, *valid])
    if is_leader():
        _make_tokens(run, files, rest)
    return run


def _translate(path: Path, output: Path) -> Translation:
    begun, ranks = begun_config(output), int(os.environ.get("WORLD_SIZE", "1"))
    kept_defaults = flattened(begun.identity()).keys() - set(begun.written or ()) if begun else ()
    with reworded(after=_how_to_go_on(output) if begun else ""):
        return Translation(path, ranks, kept_defaults)


def _how_to_go_on(output: Path) -> str:
    config = shlex.quote(str(output / CONFIG))
    return (
        f"\nTo go on with the run as it began, give the same specifiers and --train-config {config}"
    )


def _rest_path(output: Path, rest: dict[str, Any]) -> Path:
    """Named by its content, so that it replaces nobody's file."""
    return output / "log" / f"deepspeed.{digest(rest)}.json"


def _make_tokens(run: Run, files: dict[str, Path], deepspeed_rest: dict[str, Any]) -> None:
    experiment.check_is_ours(run.experiment)
    check_pretrained(run)
    with experiment.lock(run.experiment):
        if deepspeed_rest:
            write_json(_rest_path(run.experiment, deepspeed_rest), deepspeed_rest)
        for name, path in files.items():
            prepare(path, run.workdir / "data" / name)
        for stage in range(2, pipeline.TRAIN):
            pipeline.execute(run, stage)
    experiment.tell_of_mends(run.workspace(), run.experiment)
