"""`speechlm train` given ESPnet's specifiers: it prepares and tokenizes the data itself."""

import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from speechlm.config import Config
from speechlm.config.loading import build_config, merge, read_with_bases
from speechlm.config.schema import KeyPath, dotted, leaves
from speechlm.errors import UserError
from speechlm.espnet.specifiers import TASK_CHANGES, Specifier, data_section, dataset_files
from speechlm.espnet.training_config import MARKS, Translation
from speechlm.formats.audio.commands import allow_commands
from speechlm.formats.prepare import prepare
from speechlm.stages.common import experiment, pipeline
from speechlm.stages.common.record import CONFIG, begun_config
from speechlm.stages.common.run import Run, count_cores
from speechlm.stages.s5_train import check_pretrained
from speechlm.storage import digest, write_json


def is_espnet_config(path: Path) -> bool:
    return not read_with_bases(path, {}).keys().isdisjoint(MARKS)


def espnet_run(
    config_path: Path,
    overrides: Sequence[str],
    train: Sequence[Specifier],
    valid: Sequence[Specifier],
    *,
    workdir: Path,
    output: Path,
    ranks: int,
    is_rank_0: bool,
) -> Run:
    """The config may be ESPnet's or speechlm's. Only rank 0 writes."""
    data = data_section(train, valid) | {"workdir": str(workdir)}
    begun, rest = partial(begun_config, output), {}

    def build(plain: dict[str, Any], places: dict[KeyPath, str]) -> Config:
        plain = merge(merge({"tasks": TASK_CHANGES}, plain), {"data": data})
        return build_config(plain, places, overrides, config_path, begun=begun)

    if is_espnet_config(config_path):
        try:
            translation = Translation(config_path, ranks, _left_at_default(begun()))
        except UserError as error:
            raise UserError(f"{error}{_how_to_go_on(output) if begun() else ''}") from None
        if rest := translation.deepspeed_rest:
            translation.set("train.deepspeed_config", str(_rest_path(output, rest)))
        is_pretrained = build(translation.plain, translation.places).model.pretrained is not None
        translation.set("train.freeze", translation.freeze(is_pretrained) or None)
        config = build(translation.plain, translation.places)
    else:
        places: dict[KeyPath, str] = {}
        config = build(read_with_bases(config_path, places), places)
    run = Run(
        config=config,
        workdir=workdir,
        experiment=output,
        nj=count_cores(),
        config_path=config_path,
        overrides=tuple(overrides),
    )
    workspace = run.workspace()  # Stops if the specifiers do not fit together.
    # The data is compared later, once it has been prepared.
    if changes := [one for one in workspace.changes if not one.startswith("data/")]:
        raise UserError(
            f"{output} was trained with other settings, and is left as it is:\n  "
            + "\n  ".join(changes)
            + f"\nTrain a new experiment in another --output-dir.{_how_to_go_on(output)}"
        )
    if config.data.allow_commands:
        allow_commands()
    files = dataset_files([*train, *valid])
    if is_rank_0:
        _make_tokens(run, files, rest)
        experiment.tell_of_mends(run.workspace(), output)
    return run


def _left_at_default(begun: Config | None) -> set[str]:
    if begun is None:
        return set()
    return {dotted(key) for key, _ in leaves(begun.identity())} - set(begun.written or ())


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
