"""What the settings of all tokenizers share. Each type adds its own, in tokenizers/types/."""

from dataclasses import dataclass
from typing import ClassVar

from speechlm.config.data import Normalizer
from speechlm.config.schema import setting
from speechlm.registry import TOKENIZERS


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig:
    """A tokenizer's settings, and what the stages and the models must know before it is opened."""

    CHOSEN_BY = ("type", TOKENIZERS)
    MODALITY: ClassVar[str] = "text"
    """What it reads: `text`, `label` or `audio`."""
    CONTINUOUS: ClassVar[bool] = False
    """It gives floats, not tokens."""
    CAN_DECODE: ClassVar[bool] = True
    """False if it serves only as a model's input."""
    NEEDS_TRAINING_SET: ClassVar[bool] = True
    """False if it comes whole from a pretrained model."""

    type: str
    text_normalizer: Normalizer | None = setting(None, sparse=True)  # noqa: RUF009
    """Filled in for you, from `data.normalizer`."""

    @property
    def keeps_time(self) -> bool:
        """Its frames are evenly spaced, as an aligned task needs."""
        return True

    @property
    def runs_network(self) -> bool:
        """Encoding is worth an accelerator."""
        return False

    @property
    def trains_encoder(self) -> bool:
        """It gives the input of a pretrained encoder that is trained as a part of the model."""
        return False

    @property
    def vocabulary_of(self) -> str | None:
        """The transformers model whose own token ids it gives."""
        return None


@dataclass(frozen=True, kw_only=True)
class AudioConfig(TokenizerConfig):
    """Unset, both are on for input audio, except in an `aligned` task and for Whisper."""

    MODALITY = "audio"
    trim_silence: bool | None = setting(None, was=False)
    """Cut silence and steady noise from each end, and shorten long pauses."""
    normalize_loudness: bool | None = setting(None, was=False)
    """Bring every clip to one level."""
