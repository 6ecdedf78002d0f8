"""Continuous audio input: a frozen encoder's features, or what a trainable encoder reads."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from speechlm.config.schema import setting
from speechlm.config.tokenizers import AudioConfig
from speechlm.registry import register
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.base import AudioTokenizer, Clips, TokenSpace

ENCODER = "encoder"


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
            directory / ENCODER, config.layer, weights=not config.trainable, trim=config.trim
        )
        self.sample_rate, hf_config = self._encoder.sample_rate, self._encoder.config
        channels = max_frames = None
        if not config.trainable:
            width = hf_config.hidden_size
        elif self._encoder.is_whisper:
            channels, width = hf_config.num_mel_bins, 2 * hf_config.num_mel_bins
            max_frames = hf_config.max_source_positions // config.stack
        else:
            width = math.prod(hf_config.conv_stride)
        self.space = TokenSpace(
            modality="audio",
            streams=width * config.stack,
            codebook_size=0,
            continuous=True,
            channels=channels,
            max_frames=max_frames,
        )

    @classmethod
    def train(cls, config: EncoderConfig, data: Clips, directory: Path) -> None:
        from speechlm.tokenizers.common.speech_encoders import copy_encoder, encoder_config

        with pretrained.loading_source(config.model):
            hf_config = encoder_config(config.model, config.layer)
            # A trainable encoder's weights are the model's.
            copy_encoder(config.model, hf_config, directory / ENCODER, weights=not config.trainable)

    def encode(self, value: np.ndarray) -> np.ndarray:
        encoder, size = self._encoder, self.space.streams
        if not self._config.trainable:
            frames = encoder.features(value)
        elif encoder.is_whisper:
            frames = encoder.inputs(value)
        else:  # A whole number of positions, and at least one.
            frames = encoder.inputs(np.pad(value, (0, -len(value) % size if len(value) else size)))
        if missing := -len(frames) % self._config.stack:
            frames = np.concatenate([frames, frames[[-1] * missing]])
        return frames.reshape(-1, size).astype(np.float32, copy=False)
