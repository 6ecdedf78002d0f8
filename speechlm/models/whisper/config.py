"""The `model:` section of a Whisper."""

from dataclasses import dataclass

from speechlm.config.model import ModelConfig
from speechlm.config.schema import setting


@dataclass(frozen=True, kw_only=True)
class WhisperConfig:
    """For the family `whisper`."""

    language: str | None = None
    """A code such as `en`. Unset: read from utt2lang in training, and identified in decoding."""
    language_weight: float = setting(1.0, low=0)
    """Loss weight of the language token, where each token of the text has 1."""
    trim: bool = False
    """Encode each utterance at its own length, not padded to 30 s. Needs fine-tuning."""
    translate_tasks: tuple[str, ...] = ("st",)
    """The tasks for which Whisper is asked to translate. In the others it transcribes."""


@dataclass(frozen=True, kw_only=True)
class WhisperModelConfig(ModelConfig):
    """A pretrained Whisper."""

    whisper: WhisperConfig = WhisperConfig()
