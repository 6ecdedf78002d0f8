"""Train a model: stage 5 alone. Run it as it is for one rank, or under torchrun for several."""

import json
import logging
import os
import signal
import time
from functools import partial
from pathlib import Path
from typing import Any

from speechlm.bin.cli import Parser, run
from speechlm.config import load_config
from speechlm.errors import UserError
from speechlm.espnet.command import espnet_run, is_espnet_config
from speechlm.espnet.specifiers import parse_specifiers
from speechlm.formats.audio.commands import allow_commands
from speechlm.models.folder import ModelFolder
from speechlm.signals import EXIT_STOPPED, die_with_parent
from speechlm.stages.common import experiment, pipeline
from speechlm.stages.common.record import begun_config
from speechlm.stages.common.run import Run
from speechlm.stages.s5_train import check_pretrained
from speechlm.stages.s5_train.rank import is_leader, train_rank
from speechlm.train.checkpoints import Checkpoints

SPLITS, KINDS = ("train", "valid"), ("unregistered", "registered")
WANDB_OPTIONS = "wandb_mode", "wandb_project", "wandb_name", "wandb_tags"


def _parse() -> Any:
    parser = Parser("train", __doc__)
    parser.add_argument("--train-config", type=Path, required=True)
    parser.add_argument("--output-dir", type=Path, default=Path("exp/train"))
    parser.add_argument("--workdir", type=Path, help="the folder with data/ and dump/")
    parser.add_argument("--require-accelerator", action="store_true", help="never train on a CPU")
    parser.add_argument("--allow-commands", action="store_true", help="run those in a wav.scp")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    espnet = parser.add_argument_group("ESPnet's options (see docs/espnet.md)")
    for split in SPLITS:
        for kind in KINDS:
            espnet.add_argument(f"--{split}-{kind}-specifier", action="append", default=[])
    espnet.add_argument("--stats-dir", help="not needed: lengths are in the token index")
    espnet.add_argument("--save-loader-state", action="store_true", help="not needed")
    espnet.add_argument("--resume-path", type=Path, help="an exported model to start from")
    levels = ["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]
    espnet.add_argument("--log-level", type=str.upper, choices=levels, default="INFO")
    espnet.add_argument("--wandb-mode", choices=["online", "offline", "disabled"])
    espnet.add_argument("--wandb-project")
    espnet.add_argument("--wandb-name")
    espnet.add_argument("--wandb-tags", nargs="+")
    espnet.add_argument("--local_rank")
    return parser.parse()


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


def _overrides(arguments: Any) -> list[str]:
    values = {name: getattr(arguments, name) for name in WANDB_OPTIONS}
    source, output = arguments.resume_path, arguments.output_dir.resolve()
    if source is not None and not _is_where_it_resumes(source.resolve(), output):
        try:
            folder = ModelFolder.open(source).directory
        except UserError as error:
            raise UserError(f"--resume-path: {error} ESPnet's weights cannot be loaded.") from None
        values["init_from"] = str((source if source.is_file() else folder).resolve())
    given = [f"train.{name}={json.dumps(value)}" for name, value in values.items() if value]
    return given + arguments.overrides


def _has_specifiers(arguments: Any) -> bool:
    return any(value for name, value in vars(arguments).items() if name.endswith("_specifier"))


def _build_run(arguments: Any) -> Run:
    output, overrides = arguments.output_dir.resolve(), _overrides(arguments)
    train, valid = (
        parse_specifiers(*(getattr(arguments, f"{split}_{kind}_specifier") for kind in KINDS))
        for split in SPLITS
    )
    if train or valid or is_espnet_config(arguments.train_config):
        return espnet_run(
            arguments.train_config,
            overrides,
            train,
            valid,
            workdir=(arguments.workdir or output).resolve(),
            output=output,
            ranks=int(os.environ.get("WORLD_SIZE", "1")),
            is_rank_0=is_leader(),
        )
    load = partial(load_config, arguments.train_config, begun=lambda: begun_config(output))
    named = arguments.workdir or load(overrides).data.workdir
    guesses = [Path(named or "."), *output.parents[:2]]
    guesses += arguments.train_config.resolve().parents[:3]
    workdir = arguments.workdir or next((g for g in guesses if (g / "dump").is_dir()), None)
    if workdir is None:
        raise UserError(
            "there is no dump/ with tokens here. Run a recipe with `--stop_stage 4` first, "
            "and name its work folder with --workdir."
        )
    local = f"data.workdir={json.dumps(str(workdir.resolve()), ensure_ascii=False)}"
    request = Run(
        config=load([*overrides, local]),
        workdir=workdir.resolve(),
        experiment=output,
        config_path=arguments.train_config,
        overrides=tuple(overrides),
    )
    if is_leader():
        pipeline.check_earlier(request, pipeline.TRAIN, start=2)
        if arguments.train_config.resolve().parent != output / "log":  # Or run.sh has done this.
            check_pretrained(request)
            experiment.tell_of_mends(request.workspace(), output)
    return request


def main() -> int:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    arguments = _parse()
    if arguments.allow_commands:
        allow_commands()
    if arguments.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", arguments.local_rank)
    logging.getLogger("speechlm").setLevel(arguments.log_level if is_leader() else logging.ERROR)
    try:
        request = _build_run(arguments)
        finished = train_rank(request, require_accelerator=arguments.require_accelerator)
        if finished and is_leader() and _has_specifiers(arguments):
            pipeline.execute(request, pipeline.TRAIN + 1)  # No recipe is there to export it.
    except UserError:
        if not is_leader():
            time.sleep(3)  # Rank 0 mostly has the same to say, and torchrun then ends this one.
        raise
    return 0 if finished else EXIT_STOPPED


if __name__ == "__main__":
    run(main)
