"""The `train:` section."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from speechlm.config.schema import BadSetting, setting

# What ends a run. These may be raised once it has begun.
LIMITS = "max_steps", "max_epochs", "patience"


@dataclass(frozen=True, kw_only=True)
class Extension:
    """The step from which a run went on under higher limits, and its limits until then."""

    step: int = setting(0, low=0)
    max_steps: int | None = setting(None, low=0)
    max_epochs: int | None = setting(None, low=0)
    patience: int | None = setting(None, low=1)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Optimisation, checkpoints and logging."""

    max_steps: int | None = setting(None, low=0)
    """Stop after this many steps, or at `max_epochs` if that comes first. Raise it to train on."""
    max_epochs: int | None = setting(None, low=0)
    """With neither limit set, 10; for Whisper and a masked LM, 3."""
    extensions: tuple[Extension, ...] = setting((), sparse=True)
    """Filled in for you: the earlier limits of [an extended run](training.md#training-longer)."""
    tokens_per_step: int = setting(4000, low=1)
    """Average positions in one update, over all ranks. Changing it changes the result."""
    micro_batch_tokens: int | Literal["auto"] = setting("auto", low=1, free=True, was=4000)
    """Most positions in one forward pass on one rank; it [shrinks](training.md#memory) to fit."""
    lr: float = setting(1e-3, low=0)
    """Peak learning rate of AdamW. Lower by default for [trained weights](finetuning.md)."""
    new_lr: float | None = setting(None, low=0, was=None)
    """The same for what no published model brings, such as a projector. Unset: `lr`."""
    warmup_steps: int | None = setting(100, low=0)
    """Steps of warm-up. Unset, as in fine-tuning: a tenth of the run, at most 100."""
    warmup_shape: Literal["linear", "log"] = "linear"
    """How the rate rises; `log` is DeepSpeed's default."""
    warmup_start_ratio: float = setting(0.0, low=0, high=1)
    """Where the warm-up starts, as a share of `lr`."""
    schedule: Literal["cosine", "linear", "inverse_sqrt", "constant", "wsd"] = "cosine"
    """Decay after the warm-up. `wsd` (warm-up, stable, decay) holds `lr`, then decays linearly."""
    decay_steps: int | None = setting(None, low=1, sparse=True)
    """Steps of `wsd`'s decay. Unset: a fifth of the run."""
    final_lr_ratio: float = setting(0.02, low=0, high=1)
    """Where cosine, linear and wsd decay end, as a share of `lr`."""
    decay_end_step: int | None = setting(None, low=1)
    """Where cosine, linear and wsd decay end; the rate then stays. Unset: the last step."""
    betas: tuple[float, ...] = (0.9, 0.98)
    """AdamW's two decay rates."""
    eps: float = setting(1e-8, low=1e-30)
    """AdamW's epsilon."""
    weight_decay: float = setting(0.01, low=0)
    """Not applied to norms and biases."""
    clip_norm: float = setting(1.0, low=0)
    """Largest global gradient norm; 0 turns clipping off."""
    label_smoothing: float = setting(0.0, low=0, high=0.9)
    """In the training loss only."""
    stream_weights: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """By tokenizer, the loss weight of each stream. Unset: all 1."""
    freeze: tuple[str, ...] = ()
    """Parameters to keep fixed: name prefixes or shell patterns, such as `backbone.layers.0`."""
    init_from: str | None = None
    """An experiment or its model/ folder, whose weights and tokenizers this one starts from."""
    keep_start: Literal["never", "if_better", "unless_beaten"] = setting("never", was="never")
    """When [the starting model](finetuning.md) is exported, and not the trained one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting("auto", was="fp32")
    """`auto`: what the experiment began with; at first bf16 if a GPU can run it so, else fp32."""
    zero_stage: int = setting(0, low=0, high=3, free=True)
    """DeepSpeed's ZeRO stage."""
    pipeline_stages: int = setting(1, low=1, free=True)
    """Spread the layers over this many ranks. It must divide the number of ranks."""
    activation_checkpointing: bool = setting(False, free=True)
    """Recompute each layer in the backward pass, to save memory."""
    compile: bool | Literal["auto"] = setting("auto", free=True, was=False)
    """Run each layer through `torch.compile`. `auto`: on a GPU, and not on a CPU."""
    deepspeed_config: str | None = setting(None, free=True)
    """A JSON file that is merged into the generated DeepSpeed config."""
    valid_every: int | None = setting(500, low=1)
    """Steps between validations. Unset, as in fine-tuning: a tenth of the run, at most 500."""
    best_metric: str = "loss"
    """A key of the validation lines, or [a decoded one](checkpoints.md) like `asr/valid/wer`."""
    valid_decode: dict[str, Any] = field(default_factory=dict, metadata={"sparse": True})
    """Keys of `decode` for a decoded `best_metric`. The others are as when training began."""
    valid_score: dict[str, Any] = field(default_factory=dict, metadata={"sparse": True})
    """The same for `score`."""
    keep_best: int = setting(3, low=1)
    """How many of the best checkpoints are kept, and averaged in stage 6."""
    patience: int | None = setting(None, low=1)
    """Stop after this many validations in a row without a new best."""
    max_skipped_steps: int = setting(25, low=1, free=True)
    """Stop after this many steps in a row with a loss or gradient that is not finite."""
    save_every: int = setting(500, low=1, free=True)
    """Steps between checkpoints."""
    save_every_minutes: float = setting(30.0, low=0, free=True)
    """Also save after this much time; 0 turns it off."""
    keep_last: int = setting(2, low=1, free=True)
    """How many of the latest checkpoints are kept."""
    log_every: int = setting(50, low=1, free=True)
    """Steps between lines of the log."""
    tensorboard: bool = setting(True, free=True)
    """Write events to the experiment's tensorboard/ folder."""
    wandb_mode: Literal["disabled", "offline", "online"] = setting("disabled", free=True)
    """Needs the `wandb` extra."""
    wandb_project: str = setting("speechlm", free=True)
    """The wandb project."""
    wandb_name: str | None = setting(None, free=True)
    """Unset: the experiment's tag."""
    wandb_tags: tuple[str, ...] = setting((), free=True)
    """The run's wandb tags."""

    def __post_init__(self) -> None:
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise BadSetting(("betas",), "must be two numbers from 0 to below 1: [0.9, 0.98].")
        if self.new_lr and not self.lr:
            raise BadSetting(("lr",), "is 0. To train only the new parts, use train.freeze.")
        if self.decay_steps and self.schedule != "wsd":
            raise BadSetting(("decay_steps",), "is for `schedule: wsd`. Set that, or remove this.")
        if self.pipeline_stages > 1 and self.zero_stage > 1:
            raise BadSetting(
                ("pipeline_stages",),
                f"is {self.pipeline_stages}, and DeepSpeed cannot run a pipeline under "
                f"ZeRO-{self.zero_stage}. Set train.zero_stage to 1, or this to 1.",
            )
        for name, weights in self.stream_weights.items():
            if not weights or min(weights) < 0 or weights[0] == 0:
                raise BadSetting(
                    ("stream_weights", name), "must not be negative, and the first must be above 0."
                )

    def first_micro_batch_tokens(self, ranks: int, on_cpu: bool) -> int:
        """What a run starts with, until memory runs out."""
        if self.micro_batch_tokens != "auto":
            return self.micro_batch_tokens
        # A GPU refuses what does not fit, but a host kills the process.
        most = 4000 if on_cpu else 32768
        if self.pipeline_stages == 1:
            return most
        # With four micro-batches for each stage, the stages are idle less than a fifth of the time.
        return min(most, max(1000, self.tokens_per_step // (4 * ranks)))


def limits_of(settings: TrainConfig | Extension) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in LIMITS}


def before_extension(config: TrainConfig, number: int) -> TrainConfig:
    """The settings as they were before `config.extensions[number]`."""
    earlier = limits_of(config.extensions[number])
    return replace(config, extensions=config.extensions[:number], **earlier)


def lengthened(begun: TrainConfig, now: TrainConfig) -> TrainConfig:
    """`begun` with the limits of `now`, if that is an extension of it."""
    if not now.extensions or now.extensions[:-1] != begun.extensions:
        return begun
    return replace(begun, extensions=now.extensions, **limits_of(now))
