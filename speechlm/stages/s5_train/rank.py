"""Stage 5, as one rank sees it."""

import gc
import logging
import os
from contextlib import ExitStack
from dataclasses import replace

from speechlm.allocator import keep_few_kernels, keep_freed_memory, return_freed_memory
from speechlm.data.dataset import TrainingData
from speechlm.devices import computing_on
from speechlm.errors import UserError
from speechlm.stages.common import experiment
from speechlm.stages.common.run import Run
from speechlm.train.checkpoints import TrainState
from speechlm.train.restarts import RestartNeeded, Start, note_start, take_noted_tokens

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

        from speechlm.stages.common import datasets
        from speechlm.stages.s5_train.decoding import BestMetric
        from speechlm.stages.s5_train.optional_tables import with_optional_tables
        from speechlm.stages.s5_train.trainer import build_trainer
        from speechlm.train.deepspeed.accelerator import current_device, is_cpu, peak_memory_bytes
        from speechlm.train.ranks import join_ranks

        gc.freeze()  # Or each of DeepSpeed's and our collections would visit all that is imported.
        if is_cpu() and run.config.train.zero_stage == 3:
            return_freed_memory()
        elif is_cpu():
            keep_freed_memory()
            if run.config.model.pretrained:
                keep_few_kernels()
        with join_ranks(require_accelerator) as ranks:
            # Also what this rank decodes, before training and after it.
            stack.enter_context(computing_on(str(current_device())))
            if ranks.on_leader(lambda: experiment.is_finished(run.experiment)):
                logger.info(f"{run.experiment} is already trained.")
                return True
            if ranks.is_rank_0:
                note_start(run.experiment, Start(is_cpu()))
            data, config = datasets.training_data(workspace), run.located_config()
            ranks.on_leader(lambda: datasets.list_left_out(data, run.experiment))
            ranks.on_leader(lambda: datasets.tell_of_mix(data))
            ranks.on_leader(lambda: datasets.tell_of_unused_weights(config, data))
            # For the trainer alone. Decoding needs the ids of clips, which these may have joined.
            taught, digests = with_optional_tables(run, data, ranks), workspace.tokenizer_digests()
            if tokens := ranks.on_leader(lambda: take_noted_tokens(run.experiment)):
                config = replace(config, train=replace(config.train, micro_batch_tokens=tokens))
            try:
                metric = BestMetric.of(run, data)
                trainer = build_trainer(config, taught, digests, run.experiment, ranks, metric)
                if ranks.is_rank_0:
                    note_start(run.experiment, Start(is_cpu(), peak_memory_bytes() >> 20))
                state = trainer.run()
                del trainer
            except RestartNeeded as restart:
                restart.leave_note(run.experiment)
                raise
        if not state.finished:
            logger.info(f"stopped and saved at step {state.step}; the same command resumes.")
        elif not state.best:
            raise UserError(
                "no validation gave a finite score, so there is no model to export. "
                "Check the validation set, or lower train.lr, and train under another --tag."
            )
        elif is_leader():  # The others need not wait while it decodes.
            gc.collect()  # The engine's memory.
            finish(run, data, state)
        return state.finished


def finish(run: Run, data: TrainingData, state: TrainState) -> None:
    steps = state.best_steps
    if run.config.train.keep_start != "never":
        from speechlm.stages.s5_train.trial import chosen_steps

        steps = chosen_steps(run, data, steps)
    if steps == [0] and state.step:
        logger.warning(
            "step 0 is the best: training did not improve on the starting model, "
            "which is exported untouched."
        )
    experiment.finish(run.experiment, steps)
