"""The `model:` section of a Whisper."""

import re
from dataclasses import dataclass, field

from speechlm.config.model import ModelConfig
from speechlm.config.schema import BadSetting, setting
from speechlm.languages import whisper_code


@dataclass(frozen=True, kw_only=True)
class WhisperConfig:
    """For the family `whisper`."""

    language: str | None = None
    """A code such as `en`. Unset: read from utt2lang in training, and identified in decoding."""
    new_languages: dict[str, str] = field(default_factory=dict, metadata={"sparse": True})
    """Codes that get a token of their own, each with the language it starts from: `{tw: yo}`."""
    language_weight: float = setting(1.0, low=0)
    """Loss weight of the language token, where each token of the text has 1."""
    trim: bool = False
    """Encode each utterance at its own length, not padded to 30 s. Needs fine-tuning."""
    timestamps: float = setting(0.2, low=0, high=1, was=0)
    """Share of the training examples that are joined with the next few and given timestamps."""
    translate_tasks: tuple[str, ...] = ("st",)
    """The tasks for which Whisper is asked to translate. In the others it transcribes."""

    def __post_init__(self) -> None:
        for code, neighbour in self.new_languages.items():
            path = "new_languages", code
            if not re.fullmatch("[a-z]{2,8}", code):
                raise BadSetting(path, "must be named by 2 to 8 small letters, such as tw.")
            if (known := whisper_code(code)) not in (None, code):
                raise BadSetting(path, f"is a language that Whisper calls {known}. Use that code.")
            if whisper_code(neighbour) is None:
                raise BadSetting(
                    path, f"starts from {neighbour!r}, which Whisper lacks. Name one that it knows."
                )


@dataclass(frozen=True, kw_only=True)
class WhisperModelConfig(ModelConfig):
    """A pretrained Whisper."""

    whisper: WhisperConfig = WhisperConfig()
