"""Continuous audio into a language model: an encoder, if it trains, and a projector."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad
from transformers import AutoModel

from speechlm.config import ModelConfig
from speechlm.nn.attention import IMPLEMENTATION, packed_attention
from speechlm.nn.dropout import Dropout, layer_dropout, residual_branches
from speechlm.nn.sources import Sources
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.common.speech_encoders import (
    encoder_config,
    receptive_field,
    remove_last_norm,
)
from speechlm.tokenizers.types.encoder import EncoderConfig
from speechlm.tokenizers.whisper_encoder import PackedWhisperEncoder


class _WhisperClips(nn.Module):
    """Holds the weights and the dropout for `PackedWhisperEncoder`."""

    def __init__(self, network: Any, config: EncoderConfig, dropout: float) -> None:
        super().__init__()
        self.network, self._trim, self._chunk = network, config.trim, config.chunk_frames
        network.set_attn_implementation(IMPLEMENTATION)
        network.embed_positions.requires_grad_(False)
        self.dropout = layer_dropout(dropout, network.layers, network.config.d_model, "encoder")

    def forward(self, values: Tensor, frames: list[int], seeds: list[int]) -> Tensor:
        pieces, trim = frames, self._trim
        if size := self._chunk:
            pieces = [min(size, own - first) for own in frames for first in range(0, own, size)]
            trim = True
        packed = PackedWhisperEncoder(self.network, pieces, trim, values.device, packed_attention)
        self.dropout.draw(seeds, frames if trim else packed.lengths)
        return packed.without_padding(packed.encode(values.reshape(sum(frames), -1), self.dropout))


class ClipByClip(nn.Module):
    """Calls its parts once for each clip, so ranks differ, and ZeRO-3 must gather it as one."""


class WaveformEncoder(ClipByClip):
    """These encoders normalise over time."""

    def __init__(self, network: Any, dropout: float) -> None:
        super().__init__()
        self.network = network
        width = network.config.hidden_size
        self.dropout = Dropout(dropout, width, "encoder")
        branches = residual_branches(network.encoder.layers, width)
        self.dropout.follow([(network, "feature_projection"), *branches])

    def forward(self, values: Tensor, frames: list[int], seeds: list[int]) -> Tensor:
        values = values.reshape(sum(frames), -1)
        overhang = receptive_field(self.network.config) - values.shape[1]
        outputs = []
        for clip, seed in zip(values.split(frames), seeds, strict=True):
            self.dropout.draw([seed], [len(clip)])
            outputs.append(self.network(pad(clip.reshape(1, -1), (0, overhang)))[0][0])
        return torch.cat(outputs)


class ProjectedEncoder(nn.Module):
    def __init__(
        self, encoder: nn.Module | None, stack: int, width: int, output: int, model: ModelConfig
    ) -> None:
        super().__init__()
        self.encoder, self._stack, self._width = encoder, stack, width
        inner, self._is_ours = model.projector_size or output, model.projector != "voxtral"
        self.projector = nn.Sequential(
            nn.Linear(width, inner, bias=self._is_ours),
            nn.ReLU() if self._is_ours else nn.GELU(),
            nn.Linear(inner, output, bias=self._is_ours),
        )

    def forward(self, values: Tensor, lengths: list[int], seeds: list[int]) -> Tensor:
        if self.encoder is not None:
            frames = [length * self._stack for length in lengths]
            values = self.encoder(values, frames, seeds).reshape(-1, self._width)
        # Encoders differ widely in the size of their output.
        return self.projector(layer_norm(values, (self._width,)) if self._is_ours else values)


def projected_encoder(
    name: str, tokenizer: Any, features: int, output: int, model: ModelConfig, sources: Sources
) -> ProjectedEncoder:
    """From the frames of the continuous tokenizer `name`, of that many `features`, to `output`."""
    if not tokenizer.trains_encoder:
        return ProjectedEncoder(None, 1, features, output, model)
    encoder = _trainable_encoder(name, tokenizer, sources, model.dropout)
    width = encoder.network.config.hidden_size * tokenizer.stack
    return ProjectedEncoder(encoder, tokenizer.stack, width, output, model)


def _trainable_encoder(name: str, config: EncoderConfig, sources: Sources, dropout: float) -> Any:
    part = f"encoder:{name}"
    if sources.fetches:
        with pretrained.loading_source(config.model, ("tokenizers", name, "model")):
            hf_config = encoder_config(config.model, config.layer)
            sources.describe(part, hf_config)
            network = pretrained.source_network(config.model, hf_config)
    else:
        network = sources.stored(part, AutoModel)
    if network.config.model_type == "whisper":
        return _WhisperClips(network.encoder, config, dropout)
    if config.layer is not None:
        remove_last_norm(network)
    return WaveformEncoder(network, dropout)
