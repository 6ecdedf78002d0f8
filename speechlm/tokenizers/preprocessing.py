"""What is done to a clip or a text before a tokenizer of any kind gets it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from speechlm.config.tokenizers import AudioConfig
from speechlm.formats.audio.pauses import without_pauses
from speechlm.tokenizers.base import AudioTokenizer, Clips, Tokenizer

NORMAL_RMS = 0.05  # -26 dB, which leaves room for the peaks of speech.


def preprocessed(samples: np.ndarray, rate: int, config: AudioConfig) -> np.ndarray:
    if config.trim_silence:
        samples = without_pauses(samples, rate)
    if config.normalize_loudness and samples.any():
        samples = samples * (NORMAL_RMS / np.sqrt(np.mean(samples**2, dtype=np.float64)))
    return samples.astype(np.float32, copy=False)


def preprocessed_clips(clips: Clips, config: AudioConfig) -> Clips:
    return lambda rate: (preprocessed(clip, rate, config) for clip in clips(rate))


class PreprocessingTokenizer(AudioTokenizer):
    def __init__(self, config: AudioConfig, inner: AudioTokenizer) -> None:
        self._config, self._inner = config, inner
        self.space, self.sample_rate = inner.space, inner.sample_rate

    def encode(self, value: np.ndarray) -> np.ndarray:
        return self._inner.encode(preprocessed(value, self.sample_rate, self._config))

    def encode_batch(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        clips = [preprocessed(value, self.sample_rate, self._config) for value in values]
        return self._inner.encode_batch(clips)

    def decode(self, tokens: np.ndarray) -> np.ndarray:
        return self._inner.decode(tokens)


def normalized(text: str, normalizer: str) -> str:
    from speechlm.normalizers import load_normalizer

    return " ".join(load_normalizer(normalizer)(text).split())


class NormalizingTokenizer(Tokenizer):
    def __init__(self, normalizer: str, tokenizer: Tokenizer) -> None:
        self._normalizer, self._tokenizer = normalizer, tokenizer
        self.space, self.labels = tokenizer.space, tokenizer.labels

    def __getattr__(self, name: str) -> Any:
        """What its type offers beyond every tokenizer's interface."""
        return getattr(object.__getattribute__(self, "_tokenizer"), name)

    def encode(self, value: str) -> np.ndarray:
        return self._tokenizer.encode(normalized(value, self._normalizer))

    def encode_batch(self, values: Sequence[str]) -> list[np.ndarray]:
        return self._tokenizer.encode_batch([normalized(one, self._normalizer) for one in values])

    def decode(self, tokens: np.ndarray) -> Any:
        return self._tokenizer.decode(tokens)
