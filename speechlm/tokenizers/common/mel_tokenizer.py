"""What the mel tokenizers that speak share: the way from their frames to sound."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from speechlm.config.schema import setting
from speechlm.tokenizers.base import TABLES, AudioTokenizer, Clips
from speechlm.tokenizers.common.stacked_mel import MelConfig, StackedMel

VOCODER = "vocoder.safetensors"


@dataclass(frozen=True, kw_only=True)
class SpeakingMelConfig(MelConfig):
    vocoder_steps: int = setting(0, low=0, sparse=True)
    """Stage 3 trains [a vocoder](tokenizers.md#the-vocoder) for this many steps. 0: Griffin-Lim."""


class MelTokenizer(AudioTokenizer):
    def __init__(self, config: Any, directory: Path) -> None:
        self.sample_rate, self._config = config.sample_rate, config
        self._mel, self._tables = StackedMel(config), load_file(directory / TABLES)
        self._weights = load_file(directory / VOCODER) if config.vocoder_steps else None
        self.decodes_start = self._weights is not None  # Griffin-Lim's phases all hang together.

    @classmethod
    @abstractmethod
    def fit(cls, config: Any, data: Clips) -> dict[str, np.ndarray]:
        """Its tables."""

    @abstractmethod
    def features(self, tokens: np.ndarray) -> np.ndarray:
        """The stacked log-mel frames that the tokens stand for."""

    @classmethod
    def train(cls, config: Any, data: Clips, directory: Path) -> None:
        save_file(cls.fit(config, data), directory / TABLES)
        if config.vocoder_steps:
            from speechlm.tokenizers.vocoder.training import train_vocoder

            plain = cls(replace(config, vocoder_steps=0), directory)
            clips = data(config.sample_rate)
            vocoder = train_vocoder(
                config, config.vocoder_steps, clips, lambda clip: plain._frames(plain.encode(clip))
            )
            weights = {name: one.numpy() for name, one in vocoder.state_dict().items()}
            save_file(weights, directory / VOCODER)

    def decode(self, tokens: np.ndarray) -> np.ndarray:
        return self._synthesiser.to_audio(self._frames(tokens))

    def decode_start(self, tokens: np.ndarray) -> np.ndarray:
        return self._synthesiser.to_audio(self._frames(tokens), goes_on=True)

    def _frames(self, tokens: np.ndarray) -> np.ndarray:
        return self.features(tokens).reshape(-1, self._config.channels)

    @cached_property
    def _synthesiser(self) -> Any:
        """Made late, since the jobs of stage 4 do without torch."""
        if self._weights is None:
            return self._mel.front_end
        from speechlm.tokenizers.vocoder.network import Vocoder

        return Vocoder.from_weights(self._config, self._weights)
