"""What every tokenizer offers."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from speechlm.config.tokenizers import AudioConfig, TokenizerConfig
from speechlm.errors import UserError
from speechlm.registry import TOKENIZERS, Registered

HEADER = "tokenizer.json"
# A tokenizer's arrays; and among them, if it has any, (streams, size, features) code vectors.
TABLES = "tables.safetensors"
CODEBOOKS = "codebooks"
# Among the `specials` of a tokenizer with a chat template: what ends an answer.
TURN_END = "turn_end"

# The training data. Audio comes as mono float32 clips at the rate asked for, in a seeded
# random order, and is read only as far as the caller goes.
Texts = Iterable[str]
Clips = Callable[[int], Iterable[np.ndarray]]


@dataclass(frozen=True, kw_only=True)
class TokenSpace:
    """All that the model and the loader need to know of a tokenizer."""

    modality: str
    streams: int
    codebook_size: int
    channels: int | None = None
    """Set if the streams are this many mel channels, as floats or as levels in rising order."""
    unknown: int | None = None
    """The id of input that training never saw. It is never generated."""
    frame_rate: float | None = field(default=None, compare=False)
    """Frames a second of audio. It is measured when the tokenizer is stored."""
    continuous: bool = False
    """A frame is `streams` floats, and there is no codebook."""
    max_frames: int | None = None
    """The most that the pretrained network behind the tokenizer takes at once."""
    specials: dict[str, int] = field(default_factory=dict, hash=False)
    """A pretrained tokenizer's own marks, by purpose, such as `end` and `mask`."""
    seen: list[int] | None = field(default=None, hash=False, repr=False)
    """Of a pretrained tokenizer's many ids, those in the training text."""

    def check(self, tokens: np.ndarray, tokenizer: str, utterance: str) -> None:
        """Refuses what a faulty plug-in gave. Once stored, it would pass for a damaged file."""
        fits = isinstance(tokens, np.ndarray) and tokens.shape[1:] == (self.streams,)
        if self.continuous:
            wanted = "finite floats"
            fits = fits and tokens.dtype.kind == "f" and bool(np.isfinite(tokens).all())
        else:
            wanted = f"integers from 0 to {self.codebook_size - 1}"
            fits = fits and tokens.dtype.kind in "iu" and tokens.min(initial=0) >= 0
            fits = fits and tokens.max(initial=0) < self.codebook_size
        if not fits:
            raise UserError(
                f"tokenizers.{tokenizer} gave {tokens!r:.80} for {utterance}. Its `encode` must "
                f"return an array of the shape (frames, {self.streams}) that holds {wanted}."
            )


class Forecast(NamedTuple):
    """What a tokenizer is going to be."""

    space: TokenSpace
    """With its `frame_rate`, if it is for audio."""
    parameters: int = 0
    """Of the network that it keeps a copy of."""


class Tokenizer(Registered, ABC):
    """Opened from a folder that `train` filled, and that holds all it needs without pickles."""

    registry = TOKENIZERS
    Config: ClassVar[Any] = TokenizerConfig
    space: TokenSpace
    labels: Sequence[str] = ()
    """The only values that it takes, if they can be listed."""
    ADJUSTABLE: ClassVar[tuple[str, ...]] = ()
    """The settings that may differ from those of a tokenizer that it extends."""

    @abstractmethod
    def __init__(self, config: Any, directory: Path) -> None: ...

    @classmethod
    def forecast(cls, config: Any) -> Forecast | None:
        """For a dry run, from no data and no weights. None if only training tells."""
        return None

    @classmethod
    def train(cls, config: Any, data: Any, directory: Path) -> None:
        """Learn from `Texts` or `Clips`, if need be. Raises BadSetting for a wrong setting."""

    @classmethod
    def extend(cls, config: Any, data: Any, source: Path, directory: Path) -> None:
        """Copy the one in `source`, and add what `data` needs. Every token keeps its id."""
        for path in source.rglob("*"):
            if path.is_file() and path not in (source / HEADER, source / "stamp.json"):
                copy = directory / path.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)

    @abstractmethod
    def encode(self, value: Any) -> np.ndarray:
        """(frames, streams) integers below `space.codebook_size`, or floats if continuous."""

    def encode_batch(self, values: Sequence[Any]) -> list[np.ndarray]:
        """What `encode` gives for each. No value may influence another's tokens."""
        return [self.encode(value) for value in values]

    @abstractmethod
    def decode(self, tokens: np.ndarray) -> Any:
        """The text, or the float32 samples, for (frames, streams) tokens; there may be none."""


class AudioTokenizer(Tokenizer):
    """Takes and gives mono samples at `sample_rate`. Any clip gives at least one frame."""

    Config: ClassVar[Any] = AudioConfig
    sample_rate: int
    decodes_start = False
    """Whether `decode_start` holds, as it does for a causal codec. Then a sentence is streamed."""

    def decode_start(self, tokens: np.ndarray) -> np.ndarray:
        """The first samples of `decode`, as far as no further tokens could change them."""
        return self.decode(tokens)

    def decode(self, tokens: np.ndarray) -> np.ndarray:
        raise UserError(
            f"The tokenizer type {self.name} has no `decode`, so its Config must say CAN_DECODE = "
            "False. For generated speech, add tokenizers.audio_output, such as residual_mel."
        )
