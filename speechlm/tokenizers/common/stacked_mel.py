"""The settings and features that the tokenizers over log-mel frames share."""

from dataclasses import dataclass

import numpy as np

from speechlm.config.schema import BadSetting, setting
from speechlm.config.tokenizers import AudioConfig
from speechlm.tokenizers.base import Clips, TokenSpace
from speechlm.tokenizers.common.kmeans import sample_frames

# Hiss about 45 dB below speech of the normal loudness. Anything fainter is the same silence.
LOG_HISS = np.log(np.float32(2e-5))


@dataclass(frozen=True, kw_only=True)
class MelConfig(AudioConfig):
    sample_rate: int = setting(16000, low=2000, high=192000)
    """Audio is resampled to this rate, in Hz."""
    channels: int = setting(80, low=2, high=512)
    """Mel channels."""
    frame_rate: int = setting(50, low=5, high=500)
    """Mel frames a second."""
    window_seconds: float = setting(0.04, low=0.005, high=1)
    """Length of the analysis window."""
    stack: int = setting(1, low=1, high=16)
    """Mel frames joined into one position of the sequence."""

    def __post_init__(self) -> None:
        if self.sample_rate % self.frame_rate:
            raise BadSetting(
                ("frame_rate",), f"is {self.frame_rate}; it must divide {self.sample_rate}."
            )

    def space(self, codebook_size: int, streams: int | None = None) -> TokenSpace:
        """Without `streams`, each channel of each stacked frame is one."""
        return TokenSpace(
            modality="audio",
            streams=streams or self.channels * self.stack,
            codebook_size=codebook_size,
            channels=None if streams else self.channels,
            frame_rate=self.frame_rate / self.stack,
            continuous=self.CONTINUOUS,
        )


def stacked(frames: np.ndarray, stack: int) -> np.ndarray:
    """With that many frames side by side in each row. The last frame fills the last row."""
    if missing := -len(frames) % stack:
        frames = np.concatenate([frames, frames[[-1] * missing]])
    return frames.reshape(-1, stack * frames.shape[1])


class StackedMel:
    """Log-mel features with `stack` frames side by side in each row."""

    def __init__(self, config: MelConfig) -> None:
        from speechlm.tokenizers.mel import MelFrontEnd  # SciPy is slow to import.

        self._config = config
        self.front_end = MelFrontEnd(
            config.sample_rate, config.channels, config.frame_rate, config.window_seconds
        )

    def features(self, samples: np.ndarray) -> np.ndarray:
        frames = self.front_end.log_mel(samples)
        if self._config.trim_silence and self._config.normalize_loudness:
            frames = np.maximum(frames, LOG_HISS)
        return stacked(frames, self._config.stack)

    def sample(self, clips: Clips, clusters: int = 0) -> np.ndarray:
        return sample_frames(map(self.features, clips(self._config.sample_rate)), clusters)
