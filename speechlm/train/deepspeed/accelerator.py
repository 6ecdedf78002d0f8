"""This rank's device, as DeepSpeed sees it."""

import gc
import logging
import os
import resource
import sys
import warnings

import deepspeed
import numpy as np
import torch
from deepspeed.accelerator import get_accelerator

from speechlm.errors import UserError
from speechlm.tokenizers.pretrained import use_true_fp32
from speechlm.train.deepspeed import internals


def is_cpu() -> bool:
    return get_accelerator().device_name() == "cpu"


def current_device() -> torch.device:
    return torch.device(get_accelerator().current_device_name())


def device_model() -> str:
    """Such as `NVIDIA H200`; empty for a CPU."""
    module = torch.get_device_module(current_device())
    return getattr(module, "get_device_name", str)()


def supports_bf16() -> bool:
    return get_accelerator().is_bf16_supported()


def release_memory() -> None:
    gc.collect()
    if not is_cpu():
        get_accelerator().empty_cache()


def take_device(require_accelerator: bool) -> str:
    """Returns the backend over which ranks on such devices talk."""
    internals.never_compile_operators()
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # ZeRO-3 calls collectives by their old names, several times a step.
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
    accelerator = get_accelerator()
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    if not is_cpu():
        if local_rank >= accelerator.device_count():
            raise UserError(
                f"this node has {accelerator.device_count()} accelerators, too few for its ranks. "
                "Lower --ngpu."
            )
        accelerator.set_device(local_rank)
        use_true_fp32()
        # torch's advice, none of which a user can or should follow.
        for advice in r"\s*Online softmax", "TensorFloat32 tensor cores", r"barrier\(\): using":
            warnings.filterwarnings("ignore", advice, UserWarning)
    elif require_accelerator:
        raise UserError(
            "DeepSpeed finds no accelerator here. Use --ngpu 0, or install a build of torch "
            "for your device (see docs/install.md). Nodes on one machine each need their own."
        )
    return accelerator.communication_backend_name()


def seed_torch(*numbers: int) -> None:
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    # Not torch.manual_seed, which is slow: it also looks after every other kind of device.
    torch.default_generator.manual_seed(seed)
    if not is_cpu():
        get_accelerator().manual_seed(seed)


def peak_memory_bytes() -> int:
    if not is_cpu():
        return get_accelerator().max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
