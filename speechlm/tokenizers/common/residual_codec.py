"""What the neural codecs share."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from speechlm.config.schema import BadSetting
from speechlm.threads import fit_threads
from speechlm.tokenizers.base import AudioTokenizer


class ResidualCodec(AudioTokenizer):
    """A codec in which each codebook refines those before it, so the first few can stand alone."""

    _frame_samples: int
    _device: Any

    @abstractmethod
    def _codes(self, samples: Any) -> Any:
        """(1, codebooks, frames) codes of all codebooks, for (1, 1, samples)."""

    @abstractmethod
    def _sound(self, codes: Any) -> Any:
        """The samples for (1, streams, frames) codes."""

    def encode(self, value: np.ndarray) -> np.ndarray:
        import torch

        fit_threads()
        # Whole frames: some codecs drop a partial one, and fail if that leaves nothing.
        frames = max(1, math.ceil(len(value) / self._frame_samples))
        samples = np.pad(value, (0, frames * self._frame_samples - len(value)))
        batch = torch.tensor(samples, dtype=torch.float32, device=self._device)
        with torch.inference_mode():
            codes = self._codes(batch[None, None])[0, : self.space.streams]
        return codes.T.cpu().numpy().astype(np.int32, order="C")

    def decode(self, tokens: np.ndarray) -> np.ndarray:
        import torch

        if len(tokens) == 0:
            return np.zeros(0, np.float32)
        fit_threads()
        codes = torch.from_numpy(tokens.T.astype(np.int64)).to(self._device)
        with torch.inference_mode():
            return self._sound(codes[None]).flatten().clamp(-1, 1).cpu().numpy()

    def _check_streams(self, model: str) -> None:
        # By trial, because a codec's top bandwidth may use fewer codebooks than it holds.
        found = self.encode(np.zeros(self.sample_rate // 10, np.float32)).shape[1]
        if found < self.space.streams:
            raise BadSetting(
                ("streams",),
                f"is {self.space.streams}, but {model} has {found} codebooks; "
                "set it to that or less.",
            )
