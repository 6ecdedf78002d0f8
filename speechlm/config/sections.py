"""A whole config, and the checks that span its sections."""

import re
from dataclasses import dataclass, field
from typing import Any

from speechlm.config.augment import AugmentConfig
from speechlm.config.data import DataConfig, TaskConfig
from speechlm.config.decode import DecodeConfig
from speechlm.config.model import ONCE_SHARED, ModelConfig, family_of
from speechlm.config.schema import BadSetting, from_plain, setting, to_plain
from speechlm.config.score import ScoreConfig
from speechlm.config.tokenizers import TokenizerConfig
from speechlm.config.train import TrainConfig
from speechlm.errors import suggest


@dataclass(frozen=True, kw_only=True)
class Config:
    """One experiment."""

    seed: int = setting(0, low=0, high=2**32 - 1)
    """Seeds the weights, the order of the data, augmentation and dropout."""
    plugins: tuple[str, ...] = setting((), free=True)
    """Python files or modules that register families, tokenizers or metrics."""
    data: DataConfig = field(default_factory=DataConfig)
    tasks: dict[str, TaskConfig] = field(default_factory=dict)
    """Your own tasks, and changes to the built-in ones."""
    tokenizers: dict[str, TokenizerConfig] = field(default_factory=dict)
    """By name: `text`, `label`, `audio`, `audio_output`, or one that a task asks for."""
    model: ModelConfig = field(default_factory=lambda: from_plain(ModelConfig, {}))
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    decode: DecodeConfig = field(default_factory=DecodeConfig)
    score: ScoreConfig = field(default_factory=ScoreConfig)
    written: tuple[str, ...] | None = field(default=None, compare=False, metadata={"free": True})
    """Filled in for you: the keys that were written, as opposed to left at their defaults."""

    def __post_init__(self) -> None:
        for name in self.tokenizers:
            if not re.fullmatch(r"[A-Za-z]\w*", name):
                raise BadSetting(
                    ("tokenizers", name), "must be named by a letter, then letters, digits and _."
                )
        data = self.data
        if not (self.trains_nothing or data.valid_set or any(e.valid_set for e in data.mix)):
            raise BadSetting(("data", "valid_set"), "is unset, and no entry of `mix` names one.")
        family_of(self.model).check_config(self)
        if self.augment.span_mask and not family_of(self.model).layout_class.can_hide_context:
            raise BadSetting(
                ("augment", "span_mask"), f"is not for {self.model.family}; remove it."
            )
        if self.augment.equalize and not any(task.copy_voice for task in self.tasks.values()):
            raise BadSetting(("augment", "equalize"), "is for a task with `copy_voice`; remove it.")
        if self.decode.text.guidance != 1:
            raise BadSetting(("decode", "text", "guidance"), "applies to speech only; remove it.")
        for name in self.decode.tasks:
            if name not in self.tasks:
                raise BadSetting(
                    ("decode", "tasks", name), f"is no task. {suggest(name, self.tasks)}"
                )
        for path, search in self.decode.searches().items():
            if search.guidance != 1 and not self.augment.condition_dropout:
                raise BadSetting(
                    ("decode", *path, "guidance"),
                    "needs a model trained with augment.condition_dropout above 0, such as 0.1.",
                )

    @property
    def native_tokenizer(self) -> str | None:
        """The tokenizer whose embeddings and head the pretrained backbone brings."""
        text, pretrained = self.tokenizers.get("text"), self.model.pretrained
        return "text" if text and pretrained and text.vocabulary_of == pretrained else None

    @property
    def trains_nothing(self) -> bool:
        """A pretrained model is scored as it is."""
        return self.model.pretrained is not None and self.train.max_steps == 0

    def identity(self) -> dict[str, Any]:
        """The settings that decide which weights training ends with."""
        plain = to_plain(self, keep=lambda field: not field.metadata.get("free"))
        plain["model"] = ONCE_SHARED | plain["model"]
        return {key: value for key, value in plain.items() if key not in ("decode", "score")}
