"""Continuous audio into a language model: an encoder, if it trains, and a projector."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, pad
from transformers import AutoModel

from speechlm.config import ModelConfig
from speechlm.nn.attention import IMPLEMENTATION, Attend, packed_attention
from speechlm.nn.dropout import Dropout, layer_dropout, residual_branches
from speechlm.nn.network import on_device
from speechlm.nn.sources import Sources
from speechlm.tokenizers import pretrained, speech_encoders
from speechlm.tokenizers.types.encoder import EncoderConfig


class PackedWhisperEncoder:
    """Runs transformers' encoder on clips laid end to end; no clip hears another."""

    def __init__(
        self, encoder: Any, lengths: Sequence[int], trim: bool, device: torch.device
    ) -> None:
        self._encoder, self._own, self._device = encoder, list(lengths), device
        self.lengths = self._own if trim else [encoder.config.max_source_positions] * len(lengths)
        self.attend: Attend = packed_attention(self.lengths, device, self.lengths)

    def embed(self, mel: Tensor) -> Tensor:
        """From (frames, 2 x channels) to the first layer's input."""
        encoder, lengths = self._encoder, np.array(self.lengths)
        # An empty frame after each clip is the convolutions' zero padding.
        clips = [
            pad(speech_encoders.pad_with_silence(clip, length), (0, 0, 0, 1))
            for clip, length in zip(mel.split(self._own), self.lengths, strict=True)
        ]
        places = np.concatenate([np.arange(length + 1) for length in self.lengths])
        real = places < lengths.repeat(lengths + 1)
        keep, rows, positions = (
            on_device(torch.from_numpy(array), self._device)
            for array in (real.repeat(2), np.flatnonzero(real), places[real])
        )
        frames = torch.cat(clips).reshape(1, len(keep), -1).transpose(1, 2)
        hidden = gelu(encoder.conv2(gelu(encoder.conv1(frames)) * keep))[0].T.index_select(0, rows)
        return (hidden + encoder.embed_positions(positions))[None]

    def encode(self, mel: Tensor, dropout: Dropout | None = None) -> Tensor:
        """(1, frames, width)."""
        hidden = self.embed(mel) if dropout is None else dropout(self.embed(mel))
        for layer in self._encoder.layers:
            hidden = layer(hidden, None, attend=self.attend)
        return self._encoder.layer_norm(hidden)


class _WhisperEncoder(nn.Module):
    def __init__(self, network: Any, trim: bool, dropout: float) -> None:
        super().__init__()
        self.network, self._trim = network, trim
        network.set_attn_implementation(IMPLEMENTATION)
        network.embed_positions.requires_grad_(False)
        self.dropout = layer_dropout(dropout, network.layers, network.config.d_model, "encoder")

    def forward(self, values: Tensor, frames: list[int], seeds: list[int]) -> Tensor:
        packed = PackedWhisperEncoder(self.network, frames, self._trim, values.device)
        self.dropout.draw(seeds, packed.lengths)
        hidden = packed.encode(values.reshape(sum(frames), -1), self.dropout)
        outputs = hidden[0].split(packed.lengths)
        return torch.cat([output[:own] for output, own in zip(outputs, frames, strict=True)])


class WaveformEncoder(nn.Module):
    """One clip at a time, since these encoders normalise over time.

    Ranks then differ in their calls, so ZeRO-3 must gather this module's weights as one.
    """

    def __init__(self, network: Any, last_norm: bool, dropout: float) -> None:
        super().__init__()
        self.network = network
        if network.config.do_stable_layer_norm and not last_norm:
            network.encoder.layer_norm = nn.Identity()
        width = network.config.hidden_size
        self.dropout = Dropout(dropout, width, "encoder")
        branches = residual_branches(network.encoder.layers, width)
        self.dropout.follow([(network, "feature_projection"), *branches])

    def forward(self, values: Tensor, frames: list[int], seeds: list[int]) -> Tensor:
        values = values.reshape(sum(frames), -1)
        overhang = speech_encoders.receptive_field(self.network.config) - values.shape[1]
        outputs = []
        for clip, seed in zip(values.split(frames), seeds, strict=True):
            self.dropout.draw([seed], [len(clip)])
            outputs.append(self.network(pad(clip.reshape(1, -1), (0, overhang)))[0][0])
        return torch.cat(outputs)


class ProjectedEncoder(nn.Module):
    def __init__(
        self, encoder: nn.Module | None, stack: int, width: int, inner: int, output: int
    ) -> None:
        super().__init__()
        self.encoder, self._stack, self._width = encoder, stack, width
        self.projector = nn.Sequential(nn.Linear(width, inner), nn.ReLU(), nn.Linear(inner, output))

    def forward(self, values: Tensor, lengths: list[int], seeds: list[int]) -> Tensor:
        if self.encoder is not None:
            frames = [length * self._stack for length in lengths]
            values = self.encoder(values, frames, seeds).reshape(-1, self._width)
        # Encoders differ widely in the size of their output.
        return self.projector(layer_norm(values, (self._width,)))


def projected_encoder(
    name: str, tokenizer: Any, features: int, output: int, model: ModelConfig, sources: Sources
) -> ProjectedEncoder:
    """From the frames of the continuous tokenizer `name`, of that many `features`, to `output`."""
    inner = model.projector_size or output
    if not tokenizer.trains_encoder:
        return ProjectedEncoder(None, 1, features, inner, output)
    encoder = load_encoder(name, tokenizer, sources, model.dropout)
    width = encoder.network.config.hidden_size * tokenizer.stack
    return ProjectedEncoder(encoder, tokenizer.stack, width, inner, output)


def load_encoder(name: str, config: EncoderConfig, sources: Sources, dropout: float) -> Any:
    """The trainable encoder of the tokenizer `name`."""
    part = f"encoder:{name}"
    if sources.fetches:
        with pretrained.loading_source(config.model, ("tokenizers", name, "model")):
            hf_config = speech_encoders.encoder_config(
                config.model, config.layer, speech_encoders.KINDS
            )
            sources.describe(part, hf_config)
            network = pretrained.source_network(config.model, hf_config)
    else:
        network = sources.stored(part, AutoModel)
    if network.config.model_type == "whisper":
        return _WhisperEncoder(network.encoder, config.trim, dropout)
    return WaveformEncoder(network, config.layer is None, dropout)
