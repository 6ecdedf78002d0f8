"""Stage 5: start the ranks through cmd.sh, and show their log."""

import logging
import math
import re
import signal
from pathlib import Path

from speechlm.config import save_config
from speechlm.config.yaml_files import read_yaml
from speechlm.errors import UserError, reworded
from speechlm.nn.cuts import cut_layers
from speechlm.stages.common import experiment, extension
from speechlm.stages.common.jobs import run_one
from speechlm.stages.common.record import has_begun
from speechlm.stages.common.run import Run
from speechlm.train import placement
from speechlm.train.restarts import Start, noted_tokens, take_noted_start

logger = logging.getLogger(__name__)


def problem(run: Run) -> str | None:
    experiment.check_identity(workspace := run.workspace(), run.experiment)
    if extension.is_asked_for(workspace):
        return f"{run.experiment} is not yet trained to its raised limits"
    return None if experiment.is_finished(run.experiment) else f"{run.experiment} is not trained"


def check_before_queue(run: Run) -> None:
    """Refuses what the ranks would, before they wait in a queue."""
    if name := run.config.train.deepspeed_config:
        with reworded("train.deepspeed_config: "):
            read_yaml(Path(name))
    model, stages = run.config.model, run.config.train.pipeline_stages
    placement.check_ranks(run.world_size, stages)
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
        check_before_queue(run)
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
    most_tokens = math.inf
    take_noted_start(run.experiment)  # An earlier run's.
    while status := run_one(launch, options, **environment):
        tokens, start = noted_tokens(run.experiment), take_noted_start(run.experiment)
        if tokens is None or tokens >= most_tokens:
            failure = f"training failed with status {status}. Its log, shown above, is {launch.log}"
            if status == 128 + signal.SIGKILL:
                failure += f"\n{advice_after_kill(run, start)}"
            raise UserError(failure)
        most_tokens = tokens
        logger.info(f"starting the ranks again, with micro-batches of at most {tokens} tokens")


def advice_after_kill(run: Run, start: Start) -> str:
    """A host kills the process that takes too much of its memory. Only what can help is named."""
    settings, remedies = run.config.train, ["ask for more (--mem in cmd.sh, on a cluster)"]
    if run.ranks_per_node > 1:
        remedies.append("start fewer ranks on each node")
    if start.on_cpu:  # Otherwise the weights and activations are on the accelerator.
        can_shard = settings.zero_stage < 3 and settings.pipeline_stages == 1
        if can_shard and run.world_size > 1:
            remedies.append("divide the model among the ranks with train.zero_stage=3")
        if held := start.memory_mb:
            remedies.append(f"lower train.micro_batch_tokens (a rank needs {held} MB regardless)")
    return f"A rank was killed. If the host's memory ran out, {', or '.join(remedies)}."
