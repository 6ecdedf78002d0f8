"""Train a model: stage 5 alone. Run it as it is for one rank, or under torchrun for several."""

import logging
import os
import signal
import time
from pathlib import Path
from typing import Any

from speechlm.bin.cli import Parser, resolved, run
from speechlm.config import load_config
from speechlm.errors import UserError
from speechlm.espnet import command as espnet
from speechlm.signals import EXIT_STOPPED, die_with_parent
from speechlm.stages.common import experiment, pipeline
from speechlm.stages.common.record import begun_config
from speechlm.stages.common.run import Run
from speechlm.stages.s5_train import check_pretrained
from speechlm.stages.s5_train.rank import is_leader, train_rank


def _parse() -> Any:
    parser = Parser("train", __doc__)
    parser.add_argument("--train-config", type=Path, required=True)
    parser.add_argument("--output-dir", type=resolved, default="exp/train")
    parser.add_argument("--workdir", type=resolved, help="the folder with data/ and dump/")
    parser.add_argument("--require-accelerator", action="store_true", help="never train on a CPU")
    parser.add_consent_option()
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    espnet.add_options(parser)
    return parser.parse()


def _find_workdir(config: Path, overrides: list[str], output: Path) -> Path:
    named = load_config(config, overrides, begun=lambda: begun_config(output)).data.workdir
    for folder in Path(named or "."), *output.parents[:2], *config.resolve().parents[:3]:
        if (folder / "dump").is_dir():
            return folder.resolve()
    raise UserError(
        "there is no dump/ with tokens here. Run a recipe with `--stop_stage 4` first, "
        "and name its work folder with --workdir."
    )


def _build_run(arguments: Any) -> Run:
    config, output = arguments.train_config, arguments.output_dir
    overrides = espnet.as_overrides(arguments) + arguments.overrides
    if espnet.has_specifiers(arguments) or espnet.is_espnet_config(config):
        return espnet.espnet_run(arguments, overrides)
    workdir = arguments.workdir or _find_workdir(config, overrides, output)
    request = Run.from_config(config, overrides, workdir, output)
    request.give_consent()
    if is_leader():
        pipeline.check_earlier(request, pipeline.TRAIN, start=2)
        if config.resolve().parent != output / "log":  # Or run.sh has done this.
            check_pretrained(request)
            experiment.tell_of_mends(request.workspace(), output)
    return request


def main() -> int:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    arguments = _parse()
    if arguments.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", arguments.local_rank)
    logging.getLogger("speechlm").setLevel(arguments.log_level if is_leader() else logging.ERROR)
    try:
        request = _build_run(arguments)
        finished = train_rank(request, require_accelerator=arguments.require_accelerator)
        if finished and is_leader() and espnet.has_specifiers(arguments):
            pipeline.execute(request, pipeline.TRAIN + 1)  # No recipe is there to export it.
    except UserError:
        if not is_leader():
            time.sleep(3)  # Rank 0 mostly has the same to say, and torchrun then ends this one.
        raise
    return 0 if finished else EXIT_STOPPED


if __name__ == "__main__":
    run(main)
