"""dMel tokens. They need no download, and decode by Griffin-Lim."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from speechlm.config.schema import setting
from speechlm.registry import register
from speechlm.tokenizers.base import (
    TABLES,
    AudioTokenizer,
    Clips,
    Forecast,
)
from speechlm.tokenizers.common.stacked_mel import MelConfig, StackedMel


@dataclass(frozen=True, kw_only=True)
class DMelConfig(MelConfig):
    """Log-mel channels quantised to a few levels, one stream a channel (arXiv 2407.15835)."""

    levels: int = setting(16, low=2, high=256)
    """Levels in each channel."""


@register("dmel")
class DMelTokenizer(AudioTokenizer):
    Config = DMelConfig

    def __init__(self, config: DMelConfig, directory: Path) -> None:
        self.sample_rate = config.sample_rate
        self.space = self.forecast(config).space
        self._mel = StackedMel(config)
        self._low, high = load_file(directory / TABLES)["range"]
        self._step = max(high - self._low, 1e-3) / (config.levels - 1)

    @classmethod
    def forecast(cls, config: DMelConfig) -> Forecast:
        return Forecast(config.space(config.levels))

    @classmethod
    def train(cls, config: DMelConfig, data: Clips, directory: Path) -> None:
        # Percentiles, so that a few outliers do not take levels from the rest. Rounded, so that
        # the last bits of a machine's arithmetic do not move the levels.
        limits = np.percentile(StackedMel(config).sample(data), [1, 99.99]).round(2)
        save_file({"range": limits.astype(np.float32)}, directory / TABLES)

    def encode(self, value: np.ndarray) -> np.ndarray:
        levels = np.rint((self._mel.features(value) - self._low) / self._step)
        return levels.clip(0, self.space.codebook_size - 1).astype(np.int32)

    def decode(self, tokens: np.ndarray) -> np.ndarray:
        return self._mel.to_audio(self._low + self._step * tokens)
