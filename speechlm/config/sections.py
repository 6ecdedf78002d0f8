"""The one home of each setting's default, meaning and valid range."""

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from speechlm.config.model import ModelConfig
from speechlm.config.schema import BadSetting, KeyPath, setting, to_plain
from speechlm.config.tokenizers import EncoderConfig, PretrainedTextConfig, TokenizerConfig
from speechlm.errors import suggest


def _check_name(name: str, path: KeyPath) -> None:
    if not re.fullmatch(r"\w[\w.+@-]*", name):
        raise BadSetting(path, f"is {name!r}; it names a folder, so use letters, digits, _ and -.")


def _check_set_names(section: "MixEntry | DataConfig") -> None:
    names = [("train_set", section.train_set), ("valid_set", section.valid_set)]
    for key, name in names + [("test_sets", name) for name in section.test_sets or ()]:
        if name is not None:
            _check_name(name, (key,))


@dataclass(frozen=True, kw_only=True)
class SegmentConfig:
    """One condition or target of a task. A plain file name stands for `{file: NAME}`."""

    SHORTHAND: ClassVar[str] = "file"
    file: str
    """A table of the data directory. Its name tells whether it holds audio, text or labels."""
    tokenizer: str | None = None
    """A key of `tokenizers`. Unset: `text`, `label`, or `audio` (`audio_output` for targets)."""


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """What the model is given and what it must produce."""

    conditions: tuple[SegmentConfig, ...] = ()
    """What the model reads, in order."""
    targets: tuple[SegmentConfig, ...]
    """What it learns to produce, in order. The last one is scored."""
    metrics: tuple[str, ...] = setting((), free=True)
    """What stage 8 reports; the first is the headline."""
    aligned: bool = False
    """The target audio is in step with the input audio: as long, and each frame sees its twin."""
    prompt_share: float = setting(0.0, low=0, high=1, free=True)
    """In stage 7, the share of the reference that is given for the model to continue."""

    def __post_init__(self) -> None:
        if not self.targets:
            raise BadSetting(("targets",), "is empty; name at least one file, such as `text`.")


@dataclass(frozen=True, kw_only=True)
class MixEntry:
    """One task on one corpus. A plain task name stands for `{task: NAME}`."""

    SHORTHAND: ClassVar[str] = "task"
    task: str
    """A built-in task, or a key of `tasks`."""
    weight: float = setting(1.0, low=0, high=10000)
    """Passes over the set in an epoch; a fraction is drawn anew each epoch. 0: only evaluate."""
    loss_weight: float = setting(1.0, low=1e-6)
    """Weight of each of its target tokens in the loss."""
    augment: bool = True
    """Apply the `augment` section to its input audio."""
    train_set: str | None = None
    """Unset: `data.train_set`."""
    valid_set: str | None = None
    """Unset: `data.valid_set`."""
    test_sets: tuple[str, ...] | None = setting(None, free=True)
    """Unset: `data.test_sets`."""

    def __post_init__(self) -> None:
        _check_name(self.task, ("task",))
        _check_set_names(self)


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Which tasks are trained on which sets."""

    mix: tuple[MixEntry, ...] = (MixEntry(task="asr"),)
    """The tasks, each with its weight and, if they differ from those below, its sets."""
    train_set: str = "train"
    """A folder under data/."""
    valid_set: str | None = "valid"
    """A folder under data/. Unset: only the entries of `mix` that name one are validated."""
    test_sets: tuple[str, ...] = setting(("test",), free=True)
    """Folders under data/."""
    workdir: str | None = setting(None, free=True)
    """Where `speechlm train` looks for dump/. run.sh sets it."""

    def __post_init__(self) -> None:
        if not any(entry.weight > 0 for entry in self.mix):
            raise BadSetting(("mix",), "needs at least one task with a weight above 0.")
        _check_set_names(self)


@dataclass(frozen=True, kw_only=True)
class AugmentConfig:
    """Changes to the training data; the random ones are seeded by (seed, epoch, example)."""

    speeds: tuple[float, ...] = (1.0,)
    """Stage 4 tokenizes all training audio at each of these speeds; an epoch holds them all."""
    time_mask: float = setting(0.0, low=0, high=0.9)
    """Average share of the input audio's frames that are hidden."""
    time_mask_frames: int = setting(2, low=1)
    """Frames in each hidden span."""
    time_warp: float = setting(0.0, low=0, high=0.9)
    """Largest change in local speed; the length stays."""
    channel_mask: float = setting(0.0, low=0, high=0.9)
    """dMel only: widest hidden band, as a share of the channels."""
    channel_shift: int = setting(0, low=0)
    """dMel only: largest move up or down, in channels."""
    level_shift: int = setting(0, low=0)
    """dMel only: largest change of loudness, in levels."""
    condition_dropout: float = setting(0.0, low=0, high=0.9)
    """Share of speech-generating examples whose conditions are all hidden. Guidance needs it."""

    def __post_init__(self) -> None:
        if not self.speeds or not all(0.5 <= speed <= 2 for speed in self.speeds):
            raise BadSetting(("speeds",), "must be numbers from 0.5 to 2, such as [0.9, 1, 1.1].")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Optimisation, checkpoints and logging."""

    max_steps: int | None = setting(None, low=0)
    """Stop after this many steps, or at `max_epochs` if that comes first."""
    max_epochs: int | None = setting(None, low=0)
    """With neither limit set, 10."""
    tokens_per_step: int = setting(4000, low=1)
    """Average positions in one update, over all ranks. Changing it changes the result."""
    micro_batch_tokens: int = setting(4000, low=1, free=True)
    """Positions in one forward pass on one rank. Lower it if memory runs out."""
    lr: float = setting(1e-3, low=0)
    """Peak learning rate of AdamW."""
    warmup_steps: int = setting(100, low=0)
    """Steps of linear warm-up."""
    schedule: Literal["cosine", "linear", "inverse_sqrt", "constant"] = "cosine"
    """Decay after the warm-up."""
    final_lr_ratio: float = setting(0.02, low=0, high=1)
    """Where cosine and linear decay end, as a share of `lr`."""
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
    """An experiment or its model/ folder, whose weights this one starts from."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """Of the forward and backward pass; master weights are always fp32."""
    zero_stage: int = setting(0, low=0, high=3, free=True)
    """DeepSpeed's ZeRO stage."""
    pipeline_stages: int = setting(1, low=1, free=True)
    """Spread the layers over this many ranks. It must divide the number of ranks."""
    activation_checkpointing: bool = setting(False, free=True)
    """Recompute each layer in the backward pass, to save memory."""
    compile: bool = setting(False, free=True)
    """Run each layer through `torch.compile`. On a CPU that needs a C++ compiler."""
    deepspeed_config: str | None = setting(None, free=True)
    """A JSON file that is merged into the generated DeepSpeed config."""
    valid_every: int = setting(500, low=1)
    """Steps between validations."""
    best_metric: str = "loss"
    """A key of the validation lines of metrics.jsonl, such as `asr/valid/accuracy` or `step`."""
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


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    """How tokens are chosen. The defaults are greedy search."""

    temperature: float = setting(0.0, low=0)
    """Above 0, tokens are sampled."""
    top_k: int | None = setting(None, low=1)
    """Sample among this many of the likeliest tokens."""
    top_p: float = setting(1.0, low=1e-6, high=1)
    """Sample among the fewest tokens that hold this much probability."""
    guidance: float = setting(1.0, low=0)
    """Classifier-free guidance for speech; 1 is none. Needs `augment.condition_dropout`."""
    beam_size: int = setting(1, low=1, high=4096)
    """Above 1, beam search; for tokenizers of one stream."""
    length_penalty: float = 1.0
    """Beam search ranks by log-probability over length to this power."""
    ctc_weight: float = setting(0.0, low=0, high=1)
    """Share of each score that comes from CTC's prefix probability. Needs `model.ctc_weight`."""
    nbest: int = setting(1, low=1)
    """How many of the beam's hypotheses are returned."""
    max_frames: int | None = setting(None, low=1)
    """Longest output. Unset: bounded by the input's length, as the training data suggests."""

    def __post_init__(self) -> None:
        if self.nbest > self.beam_size:
            raise BadSetting(("nbest",), f"is {self.nbest}; raise beam_size to at least that.")
        if self.beam_size > 1 and self.temperature > 0:
            raise BadSetting(("beam_size",), "above 1 does not sample; set temperature to 0.")
        if self.temperature == 0 and (self.top_k is not None or self.top_p < 1):
            key = "top_k" if self.top_k is not None else "top_p"
            raise BadSetting((key,), "applies to sampling; set temperature above 0, or unset it.")


@dataclass(frozen=True, kw_only=True)
class DecodeConfig:
    """Stage 7, and the defaults of the exported model."""

    text: SearchConfig = SearchConfig()
    """For text and labels."""
    audio: SearchConfig = SearchConfig()
    """For speech."""
    tasks: dict[str, SearchConfig] = field(default_factory=dict)
    """By task, what replaces `text` or `audio` for its last target."""
    seed: int = setting(0, low=0)
    """Seeds sampling, together with each utterance's id."""
    batch_size: int = setting(64, low=1, free=True)
    """Sequences decoded at once."""
    max_utterances: int | None = setting(None, low=1)
    """Generate speech for only a seeded sample of each set. Text is always decoded in full."""

    def search(self, task: str, modality: str, is_last: bool) -> SearchConfig:
        usual = self.audio if modality == "audio" else self.text
        return self.tasks.get(task, usual) if is_last else usual


@dataclass(frozen=True, kw_only=True)
class ScoreConfig:
    """Stage 8."""

    normalizer: str = "none"
    """Applied to references and hypotheses alike."""
    judge: str | None = None
    """A Whisper model (hub name or folder) that listens to generated speech."""
    judge_language: str = "en"
    """The language that the judge listens for."""
    judge_choices: tuple[str, ...] = ()
    """If given, the judge picks the likeliest of these phrases."""
    judge_utterances: int = setting(200, low=1)
    """The judge hears a seeded sample of at most this many utterances."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """One experiment."""

    seed: int = setting(0, low=0, high=2**32 - 1)
    """Seeds the weights, the order of the data, augmentation and dropout."""
    data: DataConfig = DataConfig()
    tasks: dict[str, TaskConfig] = field(default_factory=dict)
    """Your own tasks, and changes to the built-in ones."""
    tokenizers: dict[str, TokenizerConfig] = field(default_factory=dict)
    """By name: `text`, `label`, `audio`, `audio_output`, or one that a task asks for."""
    model: ModelConfig = field(default_factory=ModelConfig)
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()
    score: ScoreConfig = ScoreConfig()

    def __post_init__(self) -> None:
        for name in self.tokenizers:
            if not re.fullmatch(r"[A-Za-z]\w*", name):
                raise BadSetting(("tokenizers", name), "must be named by letters, digits and _.")
        data = self.data
        if not (self.trains_nothing or data.valid_set or any(e.valid_set for e in data.mix)):
            raise BadSetting(("data", "valid_set"), "is unset, and no entry of `mix` names one.")
        if self.model.family != "causal_lm" and self.native_tokenizer is None:
            raise BadSetting(
                ("tokenizers", "text"),
                f"must be that of {self.model.pretrained}; remove it to get that one.",
            )
        audio = self.tokenizers.get("audio")
        fits_whisper = isinstance(audio, EncoderConfig) and audio.trainable and audio.stack == 1
        if self.model.family == "whisper" and not fits_whisper:
            raise BadSetting(("tokenizers", "audio"), "is fixed for Whisper; remove it.")
        if self.decode.text.guidance != 1:
            raise BadSetting(("decode", "text", "guidance"), "applies to speech only; remove it.")
        searches: dict[KeyPath, SearchConfig] = {("audio",): self.decode.audio}
        for name, search in self.decode.tasks.items():
            if name not in self.tasks:
                raise BadSetting(
                    ("decode", "tasks", name), f"is no task. {suggest(name, self.tasks)}"
                )
            searches["tasks", name] = search
        for path, search in [*searches.items(), (("text",), self.decode.text)]:
            if search.ctc_weight and not self.model.ctc_weight:
                raise BadSetting(
                    ("decode", *path, "ctc_weight"),
                    "needs a model trained with model.ctc_weight above 0, such as 0.3.",
                )
            if search.guidance != 1 and not self.augment.condition_dropout:
                raise BadSetting(
                    ("decode", *path, "guidance"),
                    "needs a model trained with augment.condition_dropout above 0, such as 0.1.",
                )

    @property
    def native_tokenizer(self) -> str | None:
        """The tokenizer whose embeddings and head the pretrained backbone brings."""
        text = self.tokenizers.get("text")
        is_own = isinstance(text, PretrainedTextConfig) and text.model == self.model.pretrained
        return "text" if is_own else None

    @property
    def trains_nothing(self) -> bool:
        """A pretrained model is scored as it is."""
        return self.model.pretrained is not None and self.train.max_steps == 0

    def identity(self) -> dict[str, Any]:
        """The settings that decide which weights training ends with."""
        plain = to_plain(self, keep=lambda field: not field.metadata.get("free"))
        return {key: value for key, value in plain.items() if key not in ("decode", "score")}
