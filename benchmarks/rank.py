"""A rank's way from a work folder to its first batch."""

import shutil
from pathlib import Path

import harness
import memory

from speechlm.data.iter_factory import ShardedIterFactory
from speechlm.stages.common.datasets import training_data


def first_batch(workdir, *, indexed, last_step=False):
    """What it cost, the data, and the step. Unless `indexed`, the example index is made too."""
    # Beside the index lies what stage 2 found of the sets' overlap, which stays.
    for folder in () if indexed else Path(workdir).glob("dump/examples/*/*/"):
        shutil.rmtree(folder)
    run = harness.open_run(workdir)
    settings = run.config.train
    before, growth, watch = memory.private(), memory.ResidentGrowth(), harness.Stopwatch()
    data = training_data(run.workspace())
    factory = ShardedIterFactory(
        data.train,
        data.vocabulary,
        tokens_per_step=settings.tokens_per_step,
        micro_batch_tokens=settings.first_micro_batch_tokens(1, on_cpu=True),
    )
    steps = factory.build_iter(1, start_step=factory.steps_per_epoch - 1 if last_step else 0)
    step = next(steps)
    costs = watch.read() | {"resident_growth_mb": growth.read(), "imports_mb": before}
    harness.require(step.ids, "the first step holds no example.")
    return costs | {"examples": len(data.train[0].examples)}, data, step
