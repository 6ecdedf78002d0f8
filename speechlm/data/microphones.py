"""Another microphone in another room, for features that keep a recording's level and colour."""

import numpy as np

from speechlm.config import AugmentConfig
from speechlm.tokenizers.types.log_mel import causal_features, magnitudes_of

HISS_BELOW_DB = 15, 45
# From the lowest channel to the highest: hiss falls by up to this much, and wavers by so many nats.
HISS_FALL_DB = 20
HISS_WAVERING = 0.45, 0.15


def recorded_otherwise(
    frames: np.ndarray, config: AugmentConfig, generator: np.random.Generator
) -> np.ndarray:
    """Takes and gives (frames, channels) causal log-mel features."""
    heights = np.linspace(-0.5, 0.5, frames.shape[1], dtype=np.float32)
    gain, tilt = generator.uniform(-config.gain_db, config.gain_db, 2).tolist()
    magnitudes = magnitudes_of(frames) * 10 ** ((gain + tilt * heights / 2) / 20)
    if generator.random() < config.hiss:
        below = generator.uniform(*HISS_BELOW_DB) + generator.uniform(0, HISS_FALL_DB) * heights
        hiss = np.sqrt(np.mean(magnitudes**2)) * 10 ** (-below / 20)
        wavering = generator.normal(0, np.linspace(*HISS_WAVERING, len(heights)), frames.shape)
        magnitudes = np.hypot(magnitudes, hiss * np.exp(wavering))
    return causal_features(magnitudes)
