"""Continuous audio input: a frozen encoder's features, or what a trainable encoder reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from speechlm.config.schema import BadSetting, setting
from speechlm.config.tokenizers import AudioConfig
from speechlm.registry import register
from speechlm.tokenizers.base import AudioTokenizer, Clips, Forecast, TokenSpace
from speechlm.tokenizers.common.stacked_mel import stacked

ENCODER = "encoder"
WHISPER_FRAME_RATE = 50


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(AudioConfig):
    """A speech encoder's continuous output, through a projector. For input only."""

    CONTINUOUS = True
    CAN_DECODE = False
    NEEDS_TRAINING_SET = False
    model: str
    """A hub name or a folder: Whisper, wav2vec2, HuBERT or WavLM."""
    layer: int | None = setting(None, low=0)
    """Keep this many of its transformer layers. Unset: all."""
    stack: int = setting(1, low=1, high=64)
    """Frames joined into one position of the sequence."""
    trainable: bool = False
    """Train it with the model. Otherwise stage 4 stores its features, once."""
    trim: bool = False
    """Do not pad Whisper's input to 30 s. The family `whisper` has `model.whisper.trim` instead."""
    chunk_seconds: int | None = setting(None, low=1, high=30, sparse=True)
    """Whisper encodes chunks of this length, and the last one's padding is kept, as in Voxtral."""

    def __post_init__(self) -> None:
        if self.chunk_seconds and self.trim:
            raise BadSetting(("trim",), "contradicts chunk_seconds. Remove one of the two.")
        if self.chunk_frames % self.stack:
            raise BadSetting(
                ("chunk_seconds",),
                f"gives {self.chunk_frames} frames, which `stack` ({self.stack}) must divide.",
            )

    @property
    def chunk_frames(self) -> int:
        return WHISPER_FRAME_RATE * (self.chunk_seconds or 0)

    @property
    def runs_network(self) -> bool:
        return not self.trainable  # Otherwise stage 4 stores only its input.

    @property
    def trains_encoder(self) -> bool:
        return self.trainable


@register("encoder")
class EncoderTokenizer(AudioTokenizer):
    Config = EncoderConfig

    def __init__(self, config: EncoderConfig, directory: Path) -> None:
        from speechlm.tokenizers.common.speech_encoders import CopiedEncoder

        self._config = config
        self._encoder = CopiedEncoder(
            directory / ENCODER,
            config.layer,
            weights=not config.trainable,
            trim=config.trim,
            chunk_seconds=config.chunk_seconds,
        )
        self.sample_rate = self._encoder.sample_rate
        self.space = _space(config, self._encoder.config)

    @classmethod
    def forecast(cls, config: EncoderConfig) -> Forecast:
        from speechlm.tokenizers.common.speech_encoders import forecast_encoder

        network, rate = forecast_encoder(config)
        space = replace(_space(config, network.config), frame_rate=rate / config.stack)
        return Forecast(space, 0 if config.trainable else network.num_parameters())

    @classmethod
    def train(cls, config: EncoderConfig, data: Clips, directory: Path) -> None:
        from speechlm.tokenizers.common.speech_encoders import copy_encoder

        copy_encoder(config, directory / ENCODER)

    def encode(self, value: np.ndarray) -> np.ndarray:
        return self.encode_batch([value])[0]

    def encode_batch(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        trainable = self._config.trainable
        clips = map(self._inputs, values) if trainable else self._encoder.features(values)
        return [
            stacked(frames, self._config.stack).reshape(-1, self.space.streams) for frames in clips
        ]

    def _inputs(self, samples: np.ndarray) -> np.ndarray:
        if not self._encoder.is_whisper:  # A whole number of positions, and at least one.
            size = self.space.streams
            samples = np.pad(samples, (0, -len(samples) % size if len(samples) else size))
        return self._encoder.inputs(samples).astype(np.float32, copy=False)


def _space(config: EncoderConfig, hf_config: Any) -> TokenSpace:
    channels = max_frames = None
    if config.chunk_frames > getattr(hf_config, "max_source_positions", 0):
        raise BadSetting(
            ("chunk_seconds",), "is only for a Whisper, and at most its window. Remove it."
        )
    if not config.trainable:
        width = hf_config.hidden_size
    elif hf_config.model_type == "whisper":
        channels, width = hf_config.num_mel_bins, 2 * hf_config.num_mel_bins
        max_frames = (
            None if config.chunk_seconds else hf_config.max_source_positions // config.stack
        )
    else:
        width = math.prod(hf_config.conv_stride)
    return TokenSpace(
        modality="audio",
        streams=width * config.stack,
        codebook_size=0,
        continuous=True,
        channels=channels,
        max_frames=max_frames,
        frame_rate=WHISPER_FRAME_RATE / config.stack if config.chunk_seconds else None,
    )
