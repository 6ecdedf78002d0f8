"""What the neural codecs share."""

import math
from abc import abstractmethod
from collections.abc import Sequence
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
        """(clips, codebooks, frames) codes of all codebooks, for (clips, 1, samples)."""

    @abstractmethod
    def _sound(self, codes: Any) -> Any:
        """The samples for (1, streams, frames) codes."""

    def _frames(self, clip: np.ndarray) -> int:
        """Whole ones: some codecs drop a partial frame, and fail if that leaves nothing."""
        return max(1, math.ceil(len(clip) / self._frame_samples))

    def _encode_padded(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        import torch

        frames = list(map(self._frames, clips))
        batch = np.zeros((len(clips), 1, max(frames) * self._frame_samples), np.float32)
        for row, clip in zip(batch, clips, strict=True):
            row[0, : len(clip)] = clip
        with torch.inference_mode():
            codes = self._codes(torch.from_numpy(batch).to(self._device))[:, : self.space.streams]
        rows = zip(codes.cpu().numpy(), frames, strict=True)
        return [row.T[:own].astype(np.int32, order="C") for row, own in rows]

    def encode(self, value: np.ndarray) -> np.ndarray:
        fit_threads()
        return self._encode_padded([value])[0]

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
