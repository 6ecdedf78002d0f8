"""Stage 5: start the ranks through cmd.sh, and show their log."""

import itertools
import logging
import os
import re
import shlex
import sys
from pathlib import Path

from speechlm.errors import UserError
from speechlm.nn.cuts import cut_layers
from speechlm.stages.common import experiment
from speechlm.stages.common.jobs import call, freeze_config, stays_on_cpu
from speechlm.stages.common.record import has_begun
from speechlm.stages.common.run import Run
from speechlm.train import placement

logger = logging.getLogger(__name__)


def problem(run: Run) -> str | None:
    experiment.check_identity(run.workspace(), run.experiment)
    return None if experiment.is_finished(run.experiment) else f"{run.experiment} is not trained"


def check_pipeline(run: Run) -> None:
    """Refuses what the ranks would, before they wait in a queue."""
    model, stages = run.config.model, run.config.train.pipeline_stages
    placement.check_ranks(_ranks_per_node(run) * run.num_nodes, stages)
    if model.pretrained is None:
        cut_layers(model.layers, stages)


def check_pretrained(run: Run) -> None:
    """Refuses a model that cannot be trained as asked. It computes with torch."""
    if run.config.model.pretrained is not None and not has_begun(run.experiment):
        from speechlm.models.preflight import check_model

        check_model(run.config)


def _ranks_per_node(run: Run) -> int:
    return run.ngpu or run.nproc or 1


def execute(run: Run) -> None:
    log_dir = run.experiment / "log"
    # Rank 0 takes the lock for itself; this refuses a second run before it waits in a queue.
    with experiment.lock(run.experiment):
        if problem(run) is None:
            logger.info("up to date")
            return
        check_pipeline(run)
        config = freeze_config(run, log_dir)
        log = next(p for n in itertools.count(1) if not (p := log_dir / f"train.{n}.log").exists())
    ranks = _ranks_per_node(run)
    command = shlex.split(run.cuda_cmd or "run.py")
    if run.nproc and not any(re.match("--num.threads", word) for word in command):
        command += ["--num-threads", str(ranks)]
    command += ["--gpu", str(run.ngpu)] if run.ngpu else []
    command += ["--num-nodes", str(run.num_nodes)] if run.num_nodes > 1 else []
    command += [str(log), sys.executable, "-m"]
    if ranks * run.num_nodes > 1:
        command += ["speechlm.bin.launch", str(ranks), str(run.num_nodes)]
    else:
        command += ["speechlm.bin.train"]
    command += ["--train-config", str(config), "--output-dir", str(run.experiment)]
    command += ["--require-accelerator"] if run.ngpu else []
    environment = {"DS_ACCELERATOR": "cpu"} if stays_on_cpu(run) else {}

    status = call(command, _LogFollower(log).show_new_lines, **environment)
    if status:
        raise UserError(f"training failed with status {status}. Its log, shown above, is {log}")


class _LogFollower:
    def __init__(self, path: Path) -> None:
        self._path, self._shown = path, 0

    def show_new_lines(self) -> None:
        if self._path.exists():
            with self._path.open("rb") as file:
                file.seek(min(self._shown, os.fstat(file.fileno()).st_size))
                lines = file.read().rpartition(b"\n")
                self._shown = file.tell() - len(lines[2])
            for line in lines[0].decode(errors="replace").splitlines():
                logger.info(line)
