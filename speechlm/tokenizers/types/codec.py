"""Tokens from a neural codec that transformers can load."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from speechlm.config.schema import BadSetting, setting
from speechlm.config.tokenizers import AudioConfig
from speechlm.errors import UserError
from speechlm.registry import register
from speechlm.storage import write_json
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.base import Clips, Forecast, TokenSpace
from speechlm.tokenizers.common.batches import in_batches
from speechlm.tokenizers.common.residual_codec import ResidualCodec

KINDS = ("encodec", "dac", "mimi", "xcodec")
CODEC = "codec"
REVISION = "revision.json"


@dataclass(frozen=True, kw_only=True)
class CodecConfig(AudioConfig):
    """A neural codec from transformers: EnCodec, DAC, Mimi or X-codec."""

    runs_network = True
    model: str
    """A hub name or a folder."""
    streams: int = setting(8, low=1)
    """How many of its codebooks to keep."""
    copy_weights: bool = setting(True, sparse=True)
    """If false, the codec is named by its commit on the hub, and fetched wherever it is used."""

    def __post_init__(self) -> None:
        if not self.copy_weights and Path(self.model).is_absolute():
            raise BadSetting(("copy_weights",), "is false, which needs `model` to be a hub name.")


@register("codec")
class CodecTokenizer(ResidualCodec):
    Config = CodecConfig

    def __init__(self, config: CodecConfig, directory: Path) -> None:
        source = directory / CODEC if config.copy_weights else _fetch(config.model, directory)
        self._network = pretrained.copied_network(source)
        self._device, hf_config = self._network.device, self._network.config
        self._kind = hf_config.model_type
        self.sample_rate, self._frame_samples = _timing(hf_config)
        self.space = _space(config, hf_config)
        is_causal = self._kind == "mimi" and hf_config.use_causal_conv
        self.decodes_start = is_causal and hf_config.trim_right_ratio == 1

    @classmethod
    def forecast(cls, config: CodecConfig) -> Forecast:
        with pretrained.loading_source(config.model):
            network = pretrained.weightless_network(_source_config(config.model))
        numbers = sum(tensor.numel() for tensor in network.state_dict().values())
        return Forecast(_space(config, network.config), numbers if config.copy_weights else 0)

    @classmethod
    def train(cls, config: CodecConfig, data: Clips, directory: Path) -> None:
        with pretrained.loading_source(config.model):
            hf_config = _source_config(config.model)
            network = pretrained.source_network(config.model, hf_config)
            if config.copy_weights:
                network.save_pretrained(directory / CODEC)
            else:
                write_json(directory / REVISION, {"commit": _snapshot(config.model, None).name})
        cls(config, directory)._check_streams(config.model)

    def encode_batch(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        frame_seconds = self._frame_samples / self.sample_rate
        seconds = [self._frames(value) * frame_seconds for value in values]
        padded_from = self._fewest_frames_to_pad() * frame_seconds
        return in_batches(self._encode_padded, values, seconds, self._device, padded_from)

    def _fewest_frames_to_pad(self) -> float:
        """Only a causal codec does not hear what follows a clip."""
        if self._kind not in ("encodec", "mimi"):
            return math.inf
        layers = [one for one in self._network.encoder.modules() if hasattr(one, "causal")]
        if any(not one.causal or hasattr(one, "norm") for one in layers):  # A norm spans all time.
            return math.inf
        # Before a clip may stand its mirror image, which must not reach the padding.
        return 1 + max(int(one.padding_total) * (one.pad_mode == "reflect") for one in layers)

    def _codes(self, samples: Any) -> Any:
        if self._kind == "encodec":
            # Its default is the lowest bandwidth, and its codes have a leading axis of chunks.
            bandwidth = max(self._network.config.target_bandwidths)
            return self._network.encode(samples, bandwidth=bandwidth).audio_codes[0]
        if self._kind == "mimi":  # Searching all 32 codebooks would take a quarter longer.
            wanted = min(self.space.streams, self._network.config.num_quantizers)
            return self._network.encode(samples, num_quantizers=wanted).audio_codes
        return self._network.encode(samples).audio_codes

    def _sound(self, codes: Any) -> Any:
        if self._kind == "encodec":
            return self._network.decode(codes[None], audio_scales=[None]).audio_values
        return self._network.decode(audio_codes=codes).audio_values


def _snapshot(model: str, commit: str | None) -> Path:
    """Its folder in the hub's cache, which is named by the commit."""
    from huggingface_hub import hf_hub_download

    folder = Path(hf_hub_download(model, "config.json", revision=commit)).parent
    hf_hub_download(model, "model.safetensors", revision=folder.name)
    return folder


def _fetch(model: str, directory: Path) -> Path:
    commit = json.loads((directory / REVISION).read_text())["commit"]
    try:
        return _snapshot(model, commit)
    except Exception as error:  # The hub client has no narrower class for all its failures.
        raise UserError(
            f"the tokenizer in {directory} needs {model} at the commit {commit}, which cannot be "
            f"fetched ({pretrained.cause(error)}). Check the network, or copy the hub's cache "
            "from a machine that has it."
        ) from error


def _source_config(model: str) -> Any:
    hf_config = pretrained.source_config(model, KINDS)
    if hf_config.model_type == "encodec" and (
        hf_config.audio_channels != 1 or hf_config.normalize or hf_config.chunk_length_s
    ):
        raise BadSetting(
            ("model",),
            f"is {model!r}, which codes stereo, chunked or rescaled audio; its tokens alone do not "
            "give the sound back. Choose a plain mono EnCodec, such as facebook/encodec_24khz.",
        )
    return hf_config


def _timing(hf_config: Any) -> tuple[int, int]:
    """The samples in a second, and in a frame."""
    kind = hf_config.model_type
    rate = hf_config.sample_rate if kind == "xcodec" else hf_config.sampling_rate
    if kind == "dac":  # Its hop_length is a stored copy, which need not agree with the network.
        return rate, math.prod(hf_config.downsampling_ratios)
    return rate, hf_config.frame_size if kind == "mimi" else hf_config.hop_length


def _space(config: CodecConfig, hf_config: Any) -> TokenSpace:
    (rate, frame), size = _timing(hf_config), hf_config.codebook_size
    return TokenSpace(
        modality="audio", streams=config.streams, codebook_size=size, frame_rate=rate / frame
    )
