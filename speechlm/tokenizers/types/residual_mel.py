"""Codebooks over log-mel frames. They need no download."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from speechlm.config.schema import setting
from speechlm.registry import register
from speechlm.tokenizers.base import CODEBOOKS, Clips, Forecast
from speechlm.tokenizers.common.kmeans import fit_codebook, nearest
from speechlm.tokenizers.common.mel_tokenizer import MelTokenizer, SpeakingMelConfig
from speechlm.tokenizers.common.stacked_mel import StackedMel


@dataclass(frozen=True, kw_only=True)
class ResidualMelConfig(SpeakingMelConfig):
    """Residual k-means over log-mel frames; each stream quantises what the earlier ones left."""

    streams: int = setting(4, low=1, high=64)
    """Number of codebooks."""
    codebook_size: int = setting(256, low=2, high=65536)
    """Entries in each codebook."""


@register("residual_mel")
class ResidualMelTokenizer(MelTokenizer):
    Config = ResidualMelConfig

    def __init__(self, config: ResidualMelConfig, directory: Path) -> None:
        super().__init__(config, directory)
        self.space = self.forecast(config).space
        self._codebooks = self._tables[CODEBOOKS]

    @classmethod
    def forecast(cls, config: ResidualMelConfig) -> Forecast:
        return Forecast(config.space(config.codebook_size, config.streams))

    @classmethod
    def fit(cls, config: ResidualMelConfig, data: Clips) -> dict[str, np.ndarray]:
        residual = StackedMel(config).sample(data, config.codebook_size)
        codebooks = []
        for _ in range(config.streams):
            codebooks.append(fit_codebook(residual, config.codebook_size))
            for chunk in np.array_split(residual, len(residual) // 10000 + 1):
                chunk -= codebooks[-1][nearest(chunk, codebooks[-1])]
        return {CODEBOOKS: np.stack(codebooks)}

    def encode(self, value: np.ndarray) -> np.ndarray:
        residual = self._mel.features(value)
        tokens = np.empty((len(residual), self.space.streams), np.int32)
        for stream, codebook in enumerate(self._codebooks):
            tokens[:, stream] = nearest(residual, codebook)
            residual = residual - codebook[tokens[:, stream]]
        return tokens

    def features(self, tokens: np.ndarray) -> np.ndarray:
        streams = np.arange(self.space.streams)
        return self._codebooks[streams, tokens].sum(axis=1)
