"""Stage 5, as one rank sees it."""

import logging
import os
from contextlib import ExitStack

from speechlm.errors import UserError
from speechlm.stages import experiment
from speechlm.stages.run import Run

logger = logging.getLogger(__name__)


def is_leader() -> bool:
    return os.environ.get("RANK", "0") == "0"


def train_rank(run: Run, *, require_accelerator: bool = False) -> bool:
    """Returns whether training has finished, as opposed to having been stopped."""
    workspace = run.workspace()
    with ExitStack() as stack:
        if is_leader():
            stack.enter_context(experiment.lock(run.experiment))
            experiment.begin(workspace, run.experiment)

        from speechlm.stages.datasets import list_left_out, training_data
        from speechlm.train.memory import keep_freed_memory
        from speechlm.train.ranks import join_ranks
        from speechlm.train.trainer import Trainer

        keep_freed_memory()
        ranks = stack.enter_context(join_ranks(require_accelerator))
        if ranks.on_leader(lambda: experiment.is_finished(run.experiment)):
            logger.info(f"{run.experiment} is already trained.")
            return True
        data, config = training_data(workspace), run.located_config()
        ranks.on_leader(lambda: list_left_out(data, run.experiment))
        state = Trainer(config, data, workspace.tokenizer_digests(), run.experiment, ranks).run()
        if not state.finished:
            logger.info(f"stopped and saved at step {state.step}; the same command resumes.")
        elif state.best:
            best_steps = [step for _, step in state.best]
            ranks.on_leader(lambda: experiment.finish(run.experiment, best_steps))
        else:
            raise UserError(
                "no validation gave a finite score, so there is no model to export. "
                "Check the validation set, or lower train.lr, and train under another --tag."
            )
        return state.finished
