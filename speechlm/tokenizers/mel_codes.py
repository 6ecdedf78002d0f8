"""Audio tokenizers over log-mel frames. They need no download, and decode by Griffin-Lim."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from speechlm.config.tokenizers import DMelConfig, MelConfig, ResidualMelConfig
from speechlm.tokenizers.base import CODEBOOKS, TABLES, AudioTokenizer, Clips, TokenSpace
from speechlm.tokenizers.kmeans import fit_codebook, nearest, sample_frames
from speechlm.tokenizers.mel import MelFrontEnd

# Hiss about 45 dB below speech of the normal loudness. Anything fainter is the same silence.
LOG_HISS = np.log(np.float32(2e-5))


class StackedMel:
    """Log-mel features with `stack` frames side by side in each row."""

    def __init__(self, config: MelConfig) -> None:
        self._config = config
        self._mel = MelFrontEnd(
            config.sample_rate, config.channels, config.frame_rate, config.window_seconds
        )

    def features(self, samples: np.ndarray) -> np.ndarray:
        frames = self._mel.log_mel(samples)
        if self._config.trim_silence and self._config.normalize_loudness:
            frames = np.maximum(frames, LOG_HISS)
        if missing := -len(frames) % self._config.stack:
            frames = np.concatenate([frames, frames[[-1] * missing]])
        return frames.reshape(-1, self._config.stack * self._config.channels)

    def sample(self, clips: Clips, clusters: int = 0) -> np.ndarray:
        return sample_frames(map(self.features, clips(self._config.sample_rate)), clusters)

    def to_audio(self, features: np.ndarray) -> np.ndarray:
        return self._mel.to_audio(features.reshape(-1, self._config.channels))


class DMelTokenizer(AudioTokenizer):
    def __init__(self, config: DMelConfig, directory: Path) -> None:
        self.sample_rate = config.sample_rate
        self.space = TokenSpace(
            modality="audio",
            streams=config.channels * config.stack,
            codebook_size=config.levels,
            channels=config.channels,
        )
        self._mel = StackedMel(config)
        self._low, high = load_file(directory / TABLES)["range"]
        self._step = max(high - self._low, 1e-3) / (config.levels - 1)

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


class ResidualMelTokenizer(AudioTokenizer):
    def __init__(self, config: ResidualMelConfig, directory: Path) -> None:
        self.sample_rate = config.sample_rate
        self.space = TokenSpace(
            modality="audio", streams=config.streams, codebook_size=config.codebook_size
        )
        self._mel = StackedMel(config)
        self._codebooks = load_file(directory / TABLES)[CODEBOOKS]

    @classmethod
    def train(cls, config: ResidualMelConfig, data: Clips, directory: Path) -> None:
        residual = StackedMel(config).sample(data, config.codebook_size)
        codebooks = []
        for _ in range(config.streams):
            codebooks.append(fit_codebook(residual, config.codebook_size))
            for chunk in np.array_split(residual, len(residual) // 10000 + 1):
                chunk -= codebooks[-1][nearest(chunk, codebooks[-1])]
        save_file({CODEBOOKS: np.stack(codebooks)}, directory / TABLES)

    def encode(self, value: np.ndarray) -> np.ndarray:
        residual = self._mel.features(value)
        tokens = np.empty((len(residual), self.space.streams), np.int32)
        for stream, codebook in enumerate(self._codebooks):
            tokens[:, stream] = nearest(residual, codebook)
            residual = residual - codebook[tokens[:, stream]]
        return tokens

    def decode(self, tokens: np.ndarray) -> np.ndarray:
        streams = np.arange(self.space.streams)
        return self._mel.to_audio(self._codebooks[streams, tokens].sum(axis=1))
