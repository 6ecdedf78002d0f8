"""ESPnet's training YAML and its DeepSpeed JSON, mapped where speechlm has the same thing."""

import difflib
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from speechlm.config.schema import KeyPath, dotted, leaves
from speechlm.errors import UserError
from speechlm.yaml_files import read_yaml

logger = logging.getLogger(__name__)

MARKS = "job_type", "data_loading", "multimodal_io", "preprocessor", "trainer"

_CODEC = "multimodal_io.discrete_audio."
_CODEC_TYPES = {"ESPnet": "espnet_codec", "Xcodec": "codec"}
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}

# What happens instead of each key, or section, that has no counterpart.
NO_COUNTERPART = {
    "data_loading.batchfy_method": "batches are always packed",
    "data_loading.num_workers": "tokens are dumped first, and one thread loads them",
    "data_loading.seed": "`seed` seeds the data too",
    "data_loading.save_loader_state": "the step number is all the state that the loader has",
    "multimodal_io.text": "text takes model.pretrained's tokenizer, or a new SentencePiece",
    f"{_CODEC}ssl_choice": "see encoder_kmeans in docs/tokenizers.md",
    f"{_CODEC}ssl_hf_model_tag": "see encoder_kmeans in docs/tokenizers.md",
    "multimodal_io.continuous_audio": "input audio becomes dMel, unless you set tokenizers.audio",
    "model.model_choice": "there is one model",
    "model.model_hf_tag": "a Llama is trained FROM SCRATCH, unless you pass model.pretrained=TAG",
    "model.model_conf": "a pretrained model is loaded with its own settings",
    "preprocessor.loss_region": "the loss is on the assistant's turns",
    "trainer.titan_config": "DeepSpeed is the engine",
    "scheduler.params.total_num_steps": "the schedule ends at the last step",
    "scheduler.params.warmup_min_lr": "the warm-up starts from 0",
    "scheduler.params.warmup_min_ratio": "the warm-up starts from 0",
    "scheduler.params.warmup_type": "the warm-up is linear",
    "train_batch_size": "train.tokens_per_step sets the batch",
    "train_micro_batch_size_per_gpu": "train.micro_batch_tokens sets it",
}


class _Source:
    """A file's values by dotted key, each crossed off as it is used."""

    def __init__(self, path: Path) -> None:
        document, self._lines = read_yaml(path)
        if not isinstance(document, dict):
            raise UserError(f"{path}:1: expected a mapping of keys to values.")
        self._path, self._asked = path, set(NO_COUNTERPART)
        self._keys = {dotted(key): key for key, _ in leaves(document)}
        self.unused = {dotted(key): v for key, v in leaves(document) if v not in (None, "auto")}

    def place(self, key: str) -> str:
        return f"{self._path}:{self._lines.get(self._keys.get(key, ()), 1)}"

    def take(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return self.unused.pop(key, default)

    def take_count(self, key: str) -> int | None:
        value = self.take(key)
        is_count = isinstance(value, int | float) and 1 <= value < math.inf and value % 1 == 0
        if value is not None and not is_count:
            raise UserError(f"{self.place(key)}: {key} is {value!r}; it must be 1 or more.")
        return value and int(value)

    def name_unused(self, within: tuple[str, ...] = ("",)) -> None:
        for key in [key for key in self.unused if key.startswith(within)]:
            del self.unused[key]
            reasons = (v for name, v in NO_COUNTERPART.items() if f"{key}.".startswith(f"{name}."))
            if (reason := next(reasons, None)) is None:
                self._refuse_misspelling(key)
            logger.warning(f"{self.place(key)}: {key} is not used: {reason or 'no counterpart'}.")

    def _refuse_misspelling(self, key: str) -> None:
        parts = key.split(".")
        for depth, part in enumerate(parts):
            paths = (name.split(".") for name in self._asked)
            siblings = {p[depth] for p in paths if p[:depth] == parts[:depth] and p[depth:]}
            if part not in siblings:
                if near := difflib.get_close_matches(part, siblings, n=1, cutoff=0.85):
                    raise UserError(
                        f"{self.place(key)}: {key} is not a setting. Did you mean {near[0]!r}?"
                    )
                return


class Translation:
    """`plain` is a speechlm config; `places` tells which line gave each of its values."""

    def __init__(self, path: Path, ranks: int) -> None:
        self.plain: dict[str, Any] = {}
        self.places: dict[KeyPath, str] = {}
        self.deepspeed_rest: dict[str, Any] = {}
        """What the DeepSpeed JSON holds beyond what became settings."""
        source = _Source(path)
        source.take("job_type")
        self._copy(source, "seed", "seed")
        self._copy(source, "model.activation_checkpointing", "train.activation_checkpointing")
        self._copy(source, "preprocessor.audio_cfg", "augment.condition_dropout")
        self._copy(source, "trainer.freeze_param", "train.freeze", _parameter_names)
        self._audio(source)
        if source.take("trainer.type") == "titan":
            accumulation, per_step = self._titan(source), 1
        else:
            accumulation = per_step = self._deepspeed(source)
        self._steps(source, per_step)
        if batch := source.take_count("data_loading.batch_size"):
            self._set("train.micro_batch_tokens", batch)
            self._set("train.tokens_per_step", batch * accumulation * ranks)
            logger.info(
                f"train.tokens_per_step is {batch * accumulation * ranks} (batch_size x "
                "accumulation x ranks). Pass that to get the same run on another number of ranks."
            )
        source.name_unused()

    def _steps(self, source: _Source, per_step: int) -> None:
        """ESPnet's DeepSpeed trainer counts micro-batches, `per_step` of which make an update."""
        intervals = {
            "max_step": ["max_steps"],
            "save_interval": ["save_every", "valid_every"],
            "log_interval": ["log_every"],
        }
        for theirs, ours in intervals.items():
            if count := source.take_count(f"trainer.{theirs}"):
                for key in ours:
                    self._set(f"train.{key}", max(1, count // per_step))

    def _audio(self, source: _Source) -> None:
        listens = source.take("preprocessor.audio_input", "continuous_audio") == "discrete_audio"
        source.take("preprocessor.audio_output")
        delayed = source.take(f"{_CODEC}delay_interleave", False)
        if (choice := source.take(f"{_CODEC}codec_choice")) is None:
            self._set("tokenizers.audio_output.type", "residual_mel")
            return
        name = "audio" if listens else "audio_output"
        kind = _CODEC_TYPES.get(str(choice), choice)
        self._set(f"tokenizers.{name}.type", kind, source.place(f"{_CODEC}codec_choice"))
        self._set("model.stream_pattern", "delay" if delayed else "parallel")
        self._copy(source, f"{_CODEC}codec_hf_model_tag", f"tokenizers.{name}.model")
        self._copy(source, f"{_CODEC}codec_max_token_per_frame", f"tokenizers.{name}.streams")
        if not source.unused.get(f"{_CODEC}ssl_choice"):  # Its stream would have a weight too.
            self._copy(source, f"{_CODEC}stream_weights", f"train.stream_weights.{name}")

    def _titan(self, source: _Source) -> int:
        for key in ("lr", "betas", "eps", "weight_decay"):
            self._copy(source, f"trainer.optimizer.{key}", f"train.{key}")
        self._copy(source, "trainer.lr_scheduler.warmup_steps", "train.warmup_steps")
        return source.take_count("trainer.gradient_accumulation_steps") or 1

    def _deepspeed(self, yaml: _Source) -> int:
        if (name := yaml.take("trainer.deepspeed_config")) is None:
            return 1
        if not Path(str(name)).is_file():
            raise UserError(
                f"{yaml.place('trainer.deepspeed_config')}: there is no file {name}. "
                "The path starts at the working directory."
            )
        source = _Source(Path(str(name)))
        if str(source.unused.get("optimizer.type", "adam")).lower() in ("adam", "adamw"):
            source.take("optimizer.type")
        for key in ("lr", "betas", "eps", "weight_decay"):
            self._copy(source, f"optimizer.params.{key}", f"train.{key}")
        self._set("train.schedule", "constant")
        if (schedule := _SCHEDULES.get(str(source.unused.get("scheduler.type")))) is not None:
            source.take("scheduler.type")
            self._set("train.schedule", schedule)
            self._set("train.final_lr_ratio", 0)
        self._set("train.warmup_steps", 0)
        self._copy(source, "scheduler.params.warmup_num_steps", "train.warmup_steps")
        self._copy(source, "scheduler.params.warmup_max_lr", "train.lr")
        self._copy(source, "scheduler.params.cos_min_ratio", "train.final_lr_ratio")
        self._copy(source, "gradient_clipping", "train.clip_norm")
        self._copy(source, "zero_optimization.stage", "train.zero_stage")
        for precision in ("bf16", "fp16"):
            if source.take(f"{precision}.enabled"):
                self._set("train.precision", precision)
        accumulation = source.take_count("gradient_accumulation_steps") or 1
        source.name_unused(("optimizer.", "scheduler.", "train_", "wandb.", "tensorboard."))
        for key, value in source.unused.items():
            _put(self.deepspeed_rest, key, value)
        return accumulation

    def _copy(
        self, source: _Source, theirs: str, ours: str, convert: Callable[[Any], Any] = lambda x: x
    ) -> None:
        if (value := source.take(theirs)) is not None:
            self._set(ours, convert(value), source.place(theirs))

    def _set(self, key: str, value: Any, place: str | None = None) -> None:
        _put(self.plain, key, value)
        if place is not None:
            self.places[tuple(key.split("."))] = place


def _put(mapping: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    for section in sections:
        mapping = mapping.setdefault(section, {})
    mapping[last] = value


def _parameter_names(prefixes: Any) -> list[str]:
    """Tokenizers never train here, so there is nothing to freeze for `multimodal_io`."""
    names = map(str, prefixes if isinstance(prefixes, list) else [prefixes])
    return [
        "backbone" + name.removeprefix("model") if name.split(".")[0] == "model" else name
        for name in names
        if not name.startswith("multimodal_io")
    ]
