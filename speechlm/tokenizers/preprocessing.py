"""What is done to a clip before an audio tokenizer of any kind hears it."""

from collections.abc import Sequence

import numpy as np

from speechlm.config.tokenizers import AudioConfig
from speechlm.formats.audio.pauses import without_pauses
from speechlm.tokenizers.base import AudioTokenizer, Clips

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
