"""What is done to a clip or a text before a tokenizer of any kind gets it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from speechlm.config.tokenizers import AudioConfig
from speechlm.formats.audio.loudness import at_normal_loudness
from speechlm.tokenizers.base import AudioTokenizer, Clips, Tokenizer


def preprocessed(samples: np.ndarray, rate: int, config: AudioConfig) -> np.ndarray:
    if config.trim_silence:
        from speechlm.formats.audio.pauses import without_pauses  # SciPy is slow to import.

        samples = without_pauses(samples, rate)
    if config.normalize_loudness:
        samples = at_normal_loudness(samples, rate)
    return samples.astype(np.float32, copy=False)


def preprocessed_clips(clips: Clips, config: AudioConfig) -> Clips:
    return lambda rate: (preprocessed(clip, rate, config) for clip in clips(rate))


def normalized(text: str, normalizer: str) -> str:
    from speechlm.normalizers import load_normalizer

    return " ".join(load_normalizer(normalizer)(text).split())


class Preprocessing(Tokenizer):
    """Gives another tokenizer each value after `prepare`."""

    def __init__(self, inner: Tokenizer, prepare: Callable[[Any], Any]) -> None:
        self._inner, self._prepare, self.labels = inner, prepare, inner.labels

    def __getattr__(self, name: str) -> Any:
        """Its space, and what its type offers beyond every tokenizer's interface."""
        return getattr(object.__getattribute__(self, "_inner"), name)

    def encode(self, value: Any) -> np.ndarray:
        return self._inner.encode(self._prepare(value))

    def encode_batch(self, values: Sequence[Any]) -> list[np.ndarray]:
        return self._inner.encode_batch(list(map(self._prepare, values)))

    def decode(self, tokens: np.ndarray) -> Any:
        return self._inner.decode(tokens)


class AudioPreprocessing(Preprocessing, AudioTokenizer):
    _inner: AudioTokenizer

    def __init__(self, inner: AudioTokenizer, prepare: Callable[[Any], Any]) -> None:
        super().__init__(inner, prepare)
        self.decodes_start = inner.decodes_start

    def decode_start(self, tokens: np.ndarray) -> np.ndarray:
        return self._inner.decode_start(tokens)
