"""The optimizer, schedule and precision of ESPnet's two trainers, as keys of `train`.

Each function returns how many micro-batches make an update.
"""

from speechlm.espnet.source import Settings, Source

_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_ONLY_ADAMW = "speechlm trains with AdamW alone; choose that, and a rate that suits it."
# They decide how fast TorchTitan is, and not what it computes.
_TITAN_PARALLELISM = (
    *("dp_shard", "dp_replicate", "ep", "parallel_strategy", "reshard_after_forward", "gc_freq"),
    *("compile", "compile_mode", "mixed_precision_reduce", "optimizer_storage_dtype"),
)


def from_titan(source: Source, settings: Settings, last_step: int | None) -> int:
    settings.imply({"train.lr": 1e-4, "train.weight_decay": 0.1, "train.betas": [0.9, 0.95]})
    settings.imply({"train.warmup_steps": 1000, "train.final_lr_ratio": 0})
    optimizer, schedule = "trainer.optimizer.", "trainer.lr_scheduler."
    source.require(f"{optimizer}name", "AdamW", _ONLY_ADAMW)
    for key in ("lr", "betas", "eps", "weight_decay"):
        settings.copy(source, f"{optimizer}{key}", f"train.{key}")
    first, second = (source.take_number(f"{optimizer}beta{number}") for number in (1, 2))
    if (first, second) != (None, None):
        betas = [0.9 if first is None else first, 0.95 if second is None else second]
        settings.set("train.betas", betas, source.place(f"{optimizer}beta2"))
    settings.copy(source, f"{schedule}warmup_steps", "train.warmup_steps")
    settings.copy(source, f"{schedule}min_lr_ratio", "train.final_lr_ratio")
    if (end := source.take_count(f"{schedule}decay_end_step")) != last_step:
        settings.set("train.decay_end_step", end)

    titan = "trainer.titan_config."
    settings.copy(source, f"{titan}gradient_clipping", "train.clip_norm")
    settings.set("train.precision", source.choose(f"{titan}mixed_precision_param", _PRECISIONS))
    if source.take(f"{titan}activation_checkpoint", "none") not in ("none", 0):
        settings.set("train.activation_checkpointing", True)
    source.require(f"{titan}pp_degree", 1, "Remove it; see train.pipeline_stages.")
    source.pass_over("trainer.deepspeed_config", *(titan + key for key in _TITAN_PARALLELISM))
    return source.take_count("trainer.gradient_accumulation_steps") or 1


def from_deepspeed(source: Source, settings: Settings, ranks: int, last_batch: int | None) -> int:
    """What `source` still holds afterwards is DeepSpeed's own business."""
    accumulation = _accumulation(source, ranks)
    peak = _optimizer(source, settings)
    _schedule(source, settings, peak, last_batch and last_batch // accumulation)
    settings.copy(source, "gradient_clipping", "train.clip_norm")
    settings.copy(source, "zero_optimization.stage", "train.zero_stage")
    settings.imply({"train.precision": "fp32"})
    names = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16"}
    enabled = [name for name in names if source.take(f"{name}.enabled")]
    for name in enabled:
        settings.set("train.precision", names[name])
        if names[name] != names[enabled[0]]:
            source.refuse(f"{name}.enabled", f"So is {enabled[0]}.enabled; choose one.")
    source.pass_over("wandb", "tensorboard")
    source.refuse_unused("optimizer", "scheduler")
    return accumulation


def _accumulation(source: Source, ranks: int) -> int:
    """DeepSpeed works out the one of these three that is missing."""
    steps = source.take_count("gradient_accumulation_steps")
    micro = source.take_count("train_micro_batch_size_per_gpu")
    if (whole := source.take_count("train_batch_size")) and micro:
        steps = steps or max(1, whole // (micro * ranks))
        if whole != micro * steps * ranks:
            source.refuse(
                "train_batch_size",
                f"That is not {micro} x {steps} accumulation step(s) x {ranks} rank(s). Remove it.",
            )
    return steps or 1


def _optimizer(source: Source, settings: Settings) -> float:
    """Returns its rate."""
    if "optimizer.type" in source.unused:
        settings.imply({"train.lr": 1e-3, "train.betas": [0.9, 0.999], "train.weight_decay": 0})
        if (kind := source.choose("optimizer.type", {"Adam": 1, "AdamW": 2}, _ONLY_ADAMW)) is None:
            source.pass_over("optimizer")
        if kind == 1 and source.unused.get("optimizer.params.weight_decay"):
            source.require("optimizer.params.adam_w_mode", True, _ONLY_ADAMW)
    source.require("optimizer.params.bias_correction", True, _ONLY_ADAMW)
    source.require("optimizer.params.amsgrad", False, _ONLY_ADAMW)
    source.pass_over(*(f"optimizer.params.{key}" for key in ("adam_w_mode", "torch_adam", "fused")))
    for key in ("betas", "eps", "weight_decay"):
        settings.copy(source, f"optimizer.params.{key}", f"train.{key}")
    settings.set("train.lr", lr := source.take_number("optimizer.params.lr"))
    return 1e-3 if lr is None else lr


def _schedule(source: Source, settings: Settings, peak: float, last_step: int | None) -> None:
    is_named = "scheduler.type" in source.unused
    if (schedule := source.choose("scheduler.type", _SCHEDULES)) is None:
        settings.set("train.schedule", "constant")
        settings.set("train.warmup_steps", 0)
        if is_named:  # And refused, which says enough.
            source.pass_over("scheduler")
        return
    params = "scheduler.params."
    settings.set("train.schedule", schedule)
    settings.set("train.final_lr_ratio", 0)
    settings.imply({"train.warmup_steps": 1000, "train.warmup_shape": "log"})
    settings.copy(source, f"{params}warmup_num_steps", "train.warmup_steps")
    settings.copy(source, f"{params}warmup_type", "train.warmup_shape")
    source.require(f"{params}last_batch_iteration", -1, "Remove it: a run resumes by itself.")
    if (highest := source.take_number(f"{params}warmup_max_lr")) is not None:
        settings.set("train.lr", peak := highest)
    if schedule == "cosine":
        settings.copy(source, f"{params}warmup_min_ratio", "train.warmup_start_ratio")
        settings.copy(source, f"{params}cos_min_ratio", "train.final_lr_ratio")
    elif (lowest := source.take_number(f"{params}warmup_min_lr")) and peak:
        for key in ("warmup_start_ratio", "final_lr_ratio"):
            settings.set(f"train.{key}", lowest / peak, source.place(f"{params}warmup_min_lr"))
    end = source.take_count(f"{params}total_num_steps")
    if schedule != "constant" and end != last_step:
        settings.set("train.decay_end_step", end)
