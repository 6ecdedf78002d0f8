"""What a decoder gives for live audio."""

from abc import ABC, abstractmethod

import numpy as np

from speechlm.formats.transcript import Word


class LiveRecognizer(ABC):
    """One stream, for one caller at a time. Its words' times count from its start."""

    @abstractmethod
    def feed(self, samples: np.ndarray, rate: int) -> list[Word]:
        """Takes the next (samples,) or (samples, channels), and gives the words that are new."""

    @abstractmethod
    def finish(self) -> list[Word]:
        """Ends the stream, and gives the words that the delay has held back."""
