"""Tokens from a pretrained neural codec."""

import math
from abc import abstractmethod
from pathlib import Path

import numpy as np
import torch

from speechlm.config.schema import BadSetting
from speechlm.config.tokenizers import CodecConfig
from speechlm.threads import fit_threads
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.base import AudioTokenizer, Clips, TokenSpace

KINDS = ("encodec", "dac", "mimi", "xcodec")
CODEC = "codec"


class ResidualCodec(AudioTokenizer):
    """A codec in which each codebook refines those before it, so the first few can stand alone."""

    _frame_samples: int
    _device: torch.device

    @abstractmethod
    def _codes(self, samples: torch.Tensor) -> torch.Tensor:
        """(1, codebooks, frames) codes of all codebooks, for (1, 1, samples)."""

    @abstractmethod
    def _sound(self, codes: torch.Tensor) -> torch.Tensor:
        """The samples for (1, streams, frames) codes."""

    @torch.inference_mode()
    def encode(self, value: np.ndarray) -> np.ndarray:
        fit_threads()
        # Whole frames: some codecs drop a partial one, and fail if that leaves nothing.
        frames = max(1, math.ceil(len(value) / self._frame_samples))
        samples = np.pad(value, (0, frames * self._frame_samples - len(value)))
        batch = torch.tensor(samples, dtype=torch.float32, device=self._device)
        codes = self._codes(batch[None, None])[0, : self.space.streams]
        return codes.T.cpu().numpy().astype(np.int32, order="C")

    @torch.inference_mode()
    def decode(self, tokens: np.ndarray) -> np.ndarray:
        if len(tokens) == 0:
            return np.zeros(0, np.float32)
        fit_threads()
        codes = torch.from_numpy(tokens.T.astype(np.int64)).to(self._device)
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


class CodecTokenizer(ResidualCodec):
    """EnCodec, DAC, Mimi or X-codec, through transformers."""

    def __init__(self, config: CodecConfig, directory: Path) -> None:
        with pretrained.loading_copy(directory):
            self._network = pretrained.copied_network(directory / CODEC)
        self._device, hf_config = self._network.device, self._network.config
        self._kind = hf_config.model_type
        self.sample_rate = (
            hf_config.sample_rate if self._kind == "xcodec" else hf_config.sampling_rate
        )
        if self._kind == "mimi":
            self._frame_samples = hf_config.frame_size
        elif self._kind == "dac":
            # Its hop_length is a stored copy, which need not agree with the network.
            self._frame_samples = math.prod(hf_config.downsampling_ratios)
        else:
            self._frame_samples = hf_config.hop_length
        self.space = TokenSpace(
            modality="audio", streams=config.streams, codebook_size=hf_config.codebook_size
        )

    @classmethod
    def train(cls, config: CodecConfig, data: Clips, directory: Path) -> None:
        with pretrained.loading_source(config.model):
            hf_config = pretrained.source_config(config.model, KINDS)
            if hf_config.model_type == "encodec" and (
                hf_config.audio_channels != 1 or hf_config.normalize or hf_config.chunk_length_s
            ):
                raise BadSetting(
                    ("model",),
                    f"is {config.model!r}, which codes stereo, chunked or rescaled audio; its "
                    "tokens alone do not give the sound back. Choose a plain mono EnCodec, such "
                    "as facebook/encodec_24khz.",
                )
            pretrained.source_network(config.model, hf_config).save_pretrained(directory / CODEC)
        cls(config, directory)._check_streams(config.model)

    def _codes(self, samples: torch.Tensor) -> torch.Tensor:
        if self._kind == "encodec":
            # Its default is the lowest bandwidth, and its codes have a leading axis of chunks.
            bandwidth = max(self._network.config.target_bandwidths)
            return self._network.encode(samples, bandwidth=bandwidth).audio_codes[0]
        return self._network.encode(samples).audio_codes

    def _sound(self, codes: torch.Tensor) -> torch.Tensor:
        if self._kind == "encodec":
            return self._network.decode(codes[None], audio_scales=[None]).audio_values
        return self._network.decode(audio_codes=codes).audio_values
