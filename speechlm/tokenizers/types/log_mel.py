"""Continuous log-mel frames, for a model that learns to listen from scratch."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from speechlm.config.schema import BadSetting, setting
from speechlm.registry import register
from speechlm.tokenizers.base import (
    AudioTokenizer,
    Forecast,
)
from speechlm.tokenizers.common.stacked_mel import MelConfig, StackedMel

# About the spread of speech's log-mel values. It is fixed, so that pauses do not change it.
SPREAD = 2.0
# Causal features level off below this magnitude, that of hiss at -83 dBFS, towards `SILENCE`.
FLOOR = 4e-6
SILENCE = -1.5


@dataclass(frozen=True, kw_only=True)
class LogMelConfig(MelConfig):
    """Log-mel frames less the clip's mean, read by convolutions that train. For input only."""

    CONTINUOUS = True
    CAN_DECODE = False
    causal: bool = setting(False, sparse=True)
    """For streaming: a frame depends on no later audio, so the clip's mean stays in it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("trim_silence", "normalize_loudness") if self.causal else ():
            if getattr(self, key):
                raise BadSetting((key,), "needs the whole clip, which `causal` forbids. Remove it.")
            object.__setattr__(self, key, False)


def causal_features(magnitudes: np.ndarray) -> np.ndarray:
    return (np.log1p(magnitudes / FLOOR) / SPREAD + SILENCE).astype(np.float32)


def magnitudes_of(features: np.ndarray) -> np.ndarray:
    return FLOOR * np.expm1((features - SILENCE) * SPREAD)


@register("log_mel")
class LogMelTokenizer(AudioTokenizer):
    Config = LogMelConfig

    def __init__(self, config: LogMelConfig, directory: Path) -> None:
        self.sample_rate, self._channels = config.sample_rate, config.channels
        self._mel, self._is_causal = StackedMel(config), config.causal
        self.hop = config.stack * config.sample_rate // config.frame_rate
        """The samples of one position."""
        self.reach = self._mel.front_end.overlap
        """Of causal features, the samples that a position also reads from before its own."""
        self.space = self.forecast(config).space

    @classmethod
    def forecast(cls, config: LogMelConfig) -> Forecast:
        return Forecast(config.space(codebook_size=0))

    def encode(self, value: np.ndarray) -> np.ndarray:
        if self._is_causal:  # With all that the clip would reach if silence followed it.
            after = self.reach + -(len(value) + self.reach) % self.hop
            return self.encode_next(np.pad(value, (self.reach, after if len(value) else self.hop)))
        frames = self._mel.features(value).reshape(-1, self._channels)
        centred = (frames - frames.mean(axis=0)) / SPREAD
        return centred.reshape(-1, self.space.streams).astype(np.float32)

    def encode_next(self, samples: np.ndarray) -> np.ndarray:
        """Causal features for whole positions, whose samples follow `reach` earlier ones."""
        magnitudes = self._mel.front_end.magnitudes(samples)
        return causal_features(magnitudes).reshape(-1, self.space.streams)
