"""Stage 5: start the ranks through cmd.sh, and show their log."""

import re

from speechlm.config import save_config
from speechlm.errors import UserError
from speechlm.nn.cuts import cut_layers
from speechlm.stages.common import experiment
from speechlm.stages.common.jobs import run_one
from speechlm.stages.common.record import has_begun
from speechlm.stages.common.run import Run
from speechlm.train import placement


def problem(run: Run) -> str | None:
    experiment.check_identity(run.workspace(), run.experiment)
    return None if experiment.is_finished(run.experiment) else f"{run.experiment} is not trained"


def check_pipeline(run: Run) -> None:
    """Refuses what the ranks would, before they wait in a queue."""
    model, stages = run.config.model, run.config.train.pipeline_stages
    placement.check_ranks(run.ranks_per_node * run.num_nodes, stages)
    if model.pretrained is None:
        cut_layers(model.layers, stages)


def check_pretrained(run: Run) -> None:
    """Refuses a model that cannot be trained as asked. It computes with torch."""
    if run.config.model.pretrained is not None and not has_begun(run.experiment):
        from speechlm.models.preflight import check_model

        check_model(run.config)


def is_up_to_date(run: Run) -> bool:
    if problem(run):
        return False
    _review(run)
    return True


def _review(run: Run) -> None:
    experiment.upgrade(run.workspace(), run.experiment)
    experiment.tell_of_mends(run.workspace(), run.experiment)


def execute(run: Run) -> None:
    _review(run)
    # Rank 0 takes the lock for itself; this refuses a second run before it waits in a queue.
    with experiment.lock(run.experiment):
        check_pipeline(run)
        save_config(run.config, run.config_copy(run.experiment / "log"))
    launch, options = run.launch, []
    assert launch is not None, "a program trains with `rank.train_rank`"
    if run.nproc and not any(re.match("--num.threads", word) for word in launch.runner):
        options += ["--num-threads", str(run.nproc)]
    if run.ngpu:
        options += ["--gpu", str(run.ngpu)]
    if run.num_nodes > 1:
        options += ["--num-nodes", str(run.num_nodes)]
    environment = {"DS_ACCELERATOR": "cpu"} if run.stays_on_cpu else {}
    if status := run_one(launch, options, **environment):
        raise UserError(
            f"training failed with status {status}. Its log, shown above, is {launch.log}"
        )
