"""In a check's own process: `speechlm train` with the trouble asked for, and the stages before."""

import logging
import os
import signal
import sys
import time
from functools import partial

from speechlm.config import load_config
from speechlm.stages.common import pipeline
from speechlm.stages.common.run import Run


class AtLine(logging.Handler):
    """Calls `action` when speechlm logs a line that begins so."""

    def __init__(self, beginning, action):
        super().__init__()
        self._beginning, self._action = beginning, action
        logging.getLogger("speechlm").addHandler(self)

    def emit(self, record):
        if record.getMessage().startswith(self._beginning):
            self._action()


def compile_cheaply():
    """For a rehearsal: code is traced, without the minute that it takes to generate C++ for it."""
    import torch

    torch.compile = partial(torch.compile, backend="aot_eager")


def open_run(workdir):
    config = load_config(workdir / "config.yaml", [f"data.workdir={workdir}"])
    return Run(config=config, workdir=workdir, experiment=workdir / "exp" / "default")


def prepare(workdir, last_stage):
    for stage in range(2, last_stage + 1):
        pipeline.execute(open_run(workdir), stage)


def train(device, arguments, trouble):
    """`trouble` may hold the step after which it is `killed_at`, or becomes `short_of_memory`."""
    from speechlm.bin import train

    if device == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
        from deepspeed.accelerator import get_accelerator

        type(get_accelerator()).is_fp16_supported = lambda _: (
            True
        )  # torch emulates it where need be.
        compile_cheaply()
    else:
        arguments.append("--require-accelerator")
    if step := trouble.get("killed_at"):
        AtLine(f"step {step}/", partial(_kill, trouble["once_saved"]))
    if (step := trouble.get("short_of_memory")) is not None:
        shorten = _refuse_long_rows if device == "cpu" else _limit_memory
        AtLine(f"step {step}/" if step else "training on", shorten)
    sys.argv[1:] = map(str, arguments)
    return train.main()


def _kill(checkpoint):
    while not checkpoint.exists():  # It is written in the background.
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


def _limit_memory():
    """The allocator itself then refuses what goes beyond 2 GB."""
    import torch

    gpu = torch.get_device_module()
    gpu.empty_cache()
    gpu.set_per_process_memory_fraction(2e9 / gpu.mem_get_info()[1])


def _refuse_long_rows():
    """A host would kill the process, so a rehearsal raises what a GPU's allocator does."""
    import torch
    from transformers.modeling_layers import GradientCheckpointingLayer as Layer

    def refuse(module, inputs):
        if isinstance(module, Layer) and inputs[0].shape[-2] > 200:
            raise torch.OutOfMemoryError("out of memory, for the rehearsal")

    torch.nn.modules.module.register_module_forward_pre_hook(refuse)
