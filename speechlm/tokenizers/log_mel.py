"""Continuous log-mel frames, for a model that learns to listen from scratch."""

from pathlib import Path

import numpy as np

from speechlm.config.tokenizers import LogMelConfig
from speechlm.tokenizers.base import Clips, InputOnlyTokenizer, TokenSpace
from speechlm.tokenizers.mel_codes import StackedMel

# About the spread of speech's log-mel values. It is fixed, so that pauses do not change it.
SPREAD = 2.0


class LogMelTokenizer(InputOnlyTokenizer):
    def __init__(self, config: LogMelConfig, directory: Path) -> None:
        self.sample_rate, self._mel, self._channels = (
            config.sample_rate,
            StackedMel(config),
            config.channels,
        )
        self.space = TokenSpace(
            modality="audio",
            streams=config.channels * config.stack,
            codebook_size=0,
            channels=config.channels,
            continuous=True,
        )

    @classmethod
    def train(cls, config: LogMelConfig, data: Clips, directory: Path) -> None:
        """There is nothing to learn."""

    def encode(self, value: np.ndarray) -> np.ndarray:
        frames = self._mel.features(value).reshape(-1, self._channels)
        centred = (frames - frames.mean(axis=0)) / SPREAD
        return centred.reshape(-1, self.space.streams).astype(np.float32)
