"""Continuous log-mel frames, for a model that learns to listen from scratch."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from speechlm.registry import register
from speechlm.tokenizers.base import (
    AudioTokenizer,
    Forecast,
)
from speechlm.tokenizers.common.stacked_mel import MelConfig, StackedMel

# About the spread of speech's log-mel values. It is fixed, so that pauses do not change it.
SPREAD = 2.0


@dataclass(frozen=True, kw_only=True)
class LogMelConfig(MelConfig):
    """Log-mel frames less the clip's mean, read by convolutions that train. For input only."""

    CONTINUOUS = True
    CAN_DECODE = False


@register("log_mel")
class LogMelTokenizer(AudioTokenizer):
    Config = LogMelConfig

    def __init__(self, config: LogMelConfig, directory: Path) -> None:
        self.sample_rate, self._channels = config.sample_rate, config.channels
        self._mel = StackedMel(config)
        self.space = self.forecast(config).space

    @classmethod
    def forecast(cls, config: LogMelConfig) -> Forecast:
        return Forecast(config.space(codebook_size=0))

    def encode(self, value: np.ndarray) -> np.ndarray:
        frames = self._mel.features(value).reshape(-1, self._channels)
        centred = (frames - frames.mean(axis=0)) / SPREAD
        return centred.reshape(-1, self.space.streams).astype(np.float32)
