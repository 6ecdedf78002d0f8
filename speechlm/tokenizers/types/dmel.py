"""dMel tokens. They need no download."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from speechlm.config.schema import setting
from speechlm.registry import register
from speechlm.tokenizers.base import Clips, Forecast
from speechlm.tokenizers.common.mel_tokenizer import MelTokenizer, SpeakingMelConfig
from speechlm.tokenizers.common.stacked_mel import StackedMel


@dataclass(frozen=True, kw_only=True)
class DMelConfig(SpeakingMelConfig):
    """Log-mel channels quantised to a few levels, one stream a channel (arXiv 2407.15835)."""

    levels: int = setting(16, low=2, high=256)
    """Levels in each channel."""


@register("dmel")
class DMelTokenizer(MelTokenizer):
    Config = DMelConfig

    def __init__(self, config: DMelConfig, directory: Path) -> None:
        super().__init__(config, directory)
        self.space = self.forecast(config).space
        self._low, high = self._tables["range"]
        self._step = max(high - self._low, 1e-3) / (config.levels - 1)

    @classmethod
    def forecast(cls, config: DMelConfig) -> Forecast:
        return Forecast(config.space(config.levels))

    @classmethod
    def fit(cls, config: DMelConfig, data: Clips) -> dict[str, np.ndarray]:
        # Percentiles, so that a few outliers do not take levels from the rest. Rounded, so that
        # the last bits of a machine's arithmetic do not move the levels.
        limits = np.percentile(StackedMel(config).sample(data), [1, 99.99]).round(2)
        return {"range": limits.astype(np.float32)}

    def encode(self, value: np.ndarray) -> np.ndarray:
        levels = np.rint((self._mel.features(value) - self._low) / self._step)
        return levels.clip(0, self.space.codebook_size - 1).astype(np.int32)

    def features(self, tokens: np.ndarray) -> np.ndarray:
        return self._low + self._step * tokens
