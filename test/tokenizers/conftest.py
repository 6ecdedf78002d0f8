import itertools

import numpy as np
import pytest

from speechlm.tokenizers.folder import load_tokenizer, train_tokenizer


@pytest.fixture
def build(tmp_path):
    """Trains a tokenizer, and opens it from another place, as an exported model does."""
    numbers = itertools.count()

    def build(config, data=None, into=None):
        directory = tmp_path / "in training"
        directory.mkdir(exist_ok=True)
        train_tokenizer("mine", config, data, directory)
        return load_tokenizer(directory.rename(into or tmp_path / f"moved {next(numbers)}"))

    return build


@pytest.fixture(scope="session")
def voice():
    """Makes a sound like a vowel, whose pitch, colour and loudness drift."""

    def voice(rate, seconds=1.0, seed=0):
        random = np.random.default_rng(seed)
        time = np.arange(round(rate * seconds)) / rate

        def drift(low, high):
            return np.interp(time, np.linspace(0, seconds, 6), random.uniform(low, high, 6))

        pitch, formant = drift(100, 220), drift(400, 2500)
        phase = 2 * np.pi * np.cumsum(pitch) / rate
        sound = sum(
            np.sin(number * phase) / (1 + ((number * pitch - formant) / 300) ** 2)
            for number in range(1, 18)
        )
        return (drift(0.01, 0.15) * sound + random.normal(0, 1e-3, len(time))).astype(np.float32)

    return voice


@pytest.fixture(scope="session")
def clips(voice):
    return lambda rate: (voice(rate, seed=seed) for seed in range(1, 13))
