"""DeepSpeed's JSON: generated from the typed config, with a user's own merged in."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, get_args

from deepspeed.accelerator import get_accelerator
from deepspeed.comm.config import CommsLoggerConfig
from deepspeed.monitor.config import DeepSpeedMonitorConfig
from deepspeed.profiling import constants as profiling_constants
from deepspeed.runtime import constants
from deepspeed.runtime.activation_checkpointing import config as checkpointing_constants
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.swap_tensor import constants as swap_constants
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

from speechlm.config import TrainConfig
from speechlm.config.schema import KeyPath, dotted, leaves
from speechlm.config.yaml_files import read_yaml
from speechlm.errors import UserError, suggest

# What to set instead of each DeepSpeed key that the trainer depends on.
OWNED = {
    "optimizer": "train.lr, train.betas, train.eps and train.weight_decay",
    "scheduler": "train.schedule and train.warmup_steps",
    "train_batch_size": "train.tokens_per_step",
    "train_micro_batch_size_per_gpu": "train.micro_batch_tokens",
    "gradient_accumulation_steps": "train.tokens_per_step",
    "managed_gradient_accumulation": "train.tokens_per_step",
    "gradient_clipping": "train.clip_norm",
    "zero_optimization.stage": "train.zero_stage",
    "zero_optimization.compute_grad_norm": "train.clip_norm",
    "gradient_allreduce_op": "train.lr",
    "bf16.enabled": "train.precision",
    "bf16.check_grad_overflow": "train.max_skipped_steps",
    "fp16.enabled": "train.precision",
}

_SECTIONS = {
    "zero_optimization": DeepSpeedZeroConfig,
    "bf16": DeepSpeedBF16Config,
    "fp16": DeepSpeedFP16Config,
    "bfloat16": DeepSpeedBF16Config,
    "comms_logger": CommsLoggerConfig,
    **{name: field.annotation for name, field in DeepSpeedMonitorConfig.model_fields.items()},
}
# What DeepSpeed reads at the top, beside those. Its other names count only inside a section.
_PLAIN_SECTIONS = """
activation_checkpointing aio checkpoint data_types flops_profiler optimizer scheduler torch_autocast
"""
_VALUES = """
communication_data_type dataloader_drop_last disable_allgather disable_python_gc dump_state
gradient_accumulation_steps gradient_allreduce_op gradient_clipping gradient_predivide_factor
log_level managed_gradient_accumulation memory_breakdown prescale_gradients
seq_parallel_communication_data_type steps_per_print train_batch_size
train_micro_batch_size_per_gpu use_data_before_expert_parallelism wall_clock_breakdown
zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
"""


def deepspeed_json(config: TrainConfig, parameters: int) -> dict[str, Any]:
    _check_precision(config.precision)
    bucket = _bucket_size(parameters)
    generated: dict[str, Any] = {
        # The trainer marks the end of each step itself, since its micro-batches vary in number.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": config.clip_norm,
        "gradient_allreduce_op": "mean",
        "communication_data_type": "fp32",
        "bf16": {"enabled": config.precision == "bf16", "check_grad_overflow": True},
        "fp16": {"enabled": config.precision == "fp16"},
        "zero_optimization": {
            "stage": config.zero_stage,
            "compute_grad_norm": True,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
            "sub_group_size": bucket,
            # By default, ZeRO-3 would keep a billion parameters gathered on every rank.
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_reuse_distance": 2 * bucket,
            "stage3_max_live_parameters": 4 * bucket,
        },
        "zero_force_ds_cpu_optimizer": False,
        # This timer waits for the device twice in each micro-batch.
        "timers": {"throughput": {"enabled": False}},
    }
    if config.deepspeed_config is not None:
        _merge_file(generated, Path(config.deepspeed_config))
    zero = generated["zero_optimization"]
    if config.pipeline_stages > 1 and zero.get("overlap_comm"):
        raise UserError(
            f"{config.deepspeed_config}: with zero_optimization.overlap_comm, DeepSpeed never "
            "sums a pipeline's gradients. Remove it, or set train.pipeline_stages to 1."
        )
    if config.pipeline_stages > 1 or config.precision == "fp16":
        # Without ZeRO, DeepSpeed gets a pipeline's norm wrong, and does not scale an fp16 loss.
        zero["stage"] = max(config.zero_stage, 1)
    if zero["stage"] == 0:
        generated["gradient_clipping"] = 0.0  # WholeUpdate clips, and sums in fp32.
    else:
        generated.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    return generated


def _bucket_size(parameters: int) -> int:
    """In parameters: a small part of the model, but enough to use a link's bandwidth."""
    size = min(max(parameters // 32, 2**22), 2**27, parameters)
    return size + size % 2


def _check_precision(precision: str) -> None:
    accelerator = get_accelerator()
    usable = {"fp32": True, "bf16": accelerator.is_bf16_supported()}
    usable["fp16"] = accelerator.is_fp16_supported()
    if not usable.get(precision, True):
        others = " or ".join(name for name, works in usable.items() if works)
        raise UserError(
            f"train.precision is {precision}, which this device ({accelerator.device_name()}) "
            f"does not support. Set it to {others}."
        )


def _merge_file(generated: dict[str, Any], path: Path) -> None:
    own, lines = read_yaml(path)
    if not isinstance(own, dict):
        raise UserError(f"{path}:1: a DeepSpeed config is one JSON object.")
    ours = dict(leaves(generated))
    for key, value in leaves(own):
        if key[0] not in ("optimizer", "scheduler"):
            _check_spelling(key, path, lines)
        if value == "auto":
            continue
        place = f"{path}:{lines.get(key, 1)}"
        if key[0] == "bfloat16":  # Its old name, which DeepSpeed passes over beside the new.
            key = ("bf16", *key[1:])
        instead = OWNED.get(dotted(key)) or OWNED.get(str(key[0]))
        if instead and ours.get(key) != value:
            raise UserError(
                f"{place}: {dotted(key)} is {value!r}, which conflicts with the experiment's "
                f"config. Remove it, and set {instead} there."
            )
        _check_form(key, value, place)
        section = generated
        for name in key[:-1]:
            section = section.setdefault(str(name), {})
        section[str(key[-1])] = value


def _check_form(key: KeyPath, value: Any, place: str) -> None:
    """DeepSpeed would use these as they are, and fail somewhere else."""
    if len(key) == 1 and key[0] not in _VALUES.split():
        raise UserError(f"{place}: {key[0]} is a section. Give it an object of settings, in {{}}.")
    if key == ("steps_per_print",) and not isinstance(value, int | float | None):
        raise UserError(f"{place}: steps_per_print is {value!r}. Set it to a number.")


def _check_spelling(key: KeyPath, path: Path, lines: dict[KeyPath, int]) -> None:
    """DeepSpeed passes over most keys that it does not know."""
    known = dict.fromkeys((_PLAIN_SECTIONS + _VALUES).split()) | _SECTIONS
    for depth, name in enumerate(key, 1):
        named = f"{path}:{lines.get(key[:depth], 1)}: {dotted(key[:depth])}"
        if name not in known:
            raise UserError(f"{named} is not a DeepSpeed setting. {suggest(str(name), known)}")
        if model := known[str(name)]:
            known = _fields(model)
        elif key[0] in _PLAIN_SECTIONS.split():
            known = dict.fromkeys(_plain_keys())
        elif depth < len(key):
            raise UserError(f"{named} is no section. Give it one value.")


def _fields(model: Any) -> dict[str, Any]:
    """A pydantic model's keys, each with the model nested there, if there is one."""
    fields = {}
    for name, field in model.model_fields.items():
        options = get_args(field.annotation) or [field.annotation]
        nested = next((option for option in options if hasattr(option, "model_fields")), None)
        fields[name] = fields[field.alias or name] = nested
    return fields


def _plain_keys() -> Collection[str]:
    modules = constants, checkpointing_constants, swap_constants, profiling_constants
    return {
        value
        for module in modules
        for name, value in vars(module).items()
        if name.isupper() and isinstance(value, str) and value.isidentifier()
    }
