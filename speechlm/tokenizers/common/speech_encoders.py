"""Pretrained speech encoders: loading one, copying it, and running the copy on clips."""

import warnings
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from speechlm.config.schema import BadSetting
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.common.batches import in_batches
from speechlm.tokenizers.whisper_encoder import PackedWhisperEncoder, chunked_mel, whisper_mel

WAVEFORM_KINDS = ("wav2vec2", "hubert", "wavlm")
KINDS = ("whisper", *WAVEFORM_KINDS)


def encoder_config(model: str, layer: int | None, kinds: tuple[str, ...] = KINDS) -> Any:
    """The transformers config of the encoder, cut off above `layer`."""
    hf_config = pretrained.source_config(model, kinds)
    if layer is not None:
        if layer > hf_config.num_hidden_layers:
            raise BadSetting(
                ("layer",),
                f"is {layer}, but {model} has {hf_config.num_hidden_layers} layers; "
                "set it to that or less.",
            )
        hf_config.num_hidden_layers = layer
    if hf_config.model_type != "whisper":
        hf_config.add_adapter = False
        # No mask embedding: many checkpoints lack it, and a random one would differ each time.
        hf_config.mask_time_prob = hf_config.mask_feature_prob = 0.0
    return hf_config


def copy_encoder(config: Any, directory: Path, kinds: tuple[str, ...] = KINDS) -> None:
    """Of a tokenizer's `config`. The weights of an encoder that trains are the model's."""
    with pretrained.loading_source(config.model):
        kept = hf_config = encoder_config(config.model, config.layer, kinds)
        AutoFeatureExtractor.from_pretrained(config.model).save_pretrained(directory)
        if not config.trains_encoder:
            network = pretrained.source_network(config.model, hf_config)
            kept = network.encoder if hf_config.model_type == "whisper" else network
        kept.save_pretrained(directory)


def forecast_encoder(config: Any, kinds: tuple[str, ...] = KINDS) -> tuple[Any, float]:
    """What `copy_encoder` would copy, without weights, and its frames a second."""
    with pretrained.loading_source(config.model):
        network = pretrained.weightless_network(encoder_config(config.model, config.layer, kinds))
        extractor = AutoFeatureExtractor.from_pretrained(config.model)
    if network.config.model_type == "whisper":
        return network.encoder, extractor.sampling_rate / extractor.hop_length / 2
    return network, extractor.sampling_rate / network.config.inputs_to_logits_ratio


def receptive_field(hf_config: Any) -> int:
    """The samples behind one frame of a waveform encoder."""
    samples = 1
    for kernel, stride in zip(
        hf_config.conv_kernel[::-1], hf_config.conv_stride[::-1], strict=True
    ):
        samples = (samples - 1) * stride + kernel
    return samples


def remove_last_norm(network: Any) -> None:
    """For a waveform encoder that is cut off: this norm was trained for the top layer's output."""
    if network.config.do_stable_layer_norm:
        network.encoder.layer_norm = torch.nn.Identity()


class CopiedEncoder:
    """What `copy_encoder` wrote. Its methods take samples, and give (frames, width) floats."""

    def __init__(
        self,
        directory: Path,
        layer: int | None,
        *,
        weights: bool = True,
        trim: bool = False,
        chunk_seconds: int | None = None,
    ) -> None:
        with pretrained.quiet():
            self._extractor = AutoFeatureExtractor.from_pretrained(directory, local_files_only=True)
            self.config = AutoConfig.from_pretrained(directory, local_files_only=True)
        self.sample_rate: int = self._extractor.sampling_rate
        self.is_whisper = self.config.model_type == "whisper"
        self._trim, self._chunk_seconds = trim or bool(chunk_seconds), chunk_seconds
        if weights and self.is_whisper:
            self._network = pretrained.copied_network(directory, WhisperEncoder)
        elif weights:
            self._network = pretrained.copied_network(directory)
            if layer is not None:
                remove_last_norm(self._network)

    def inputs(self, samples: np.ndarray) -> np.ndarray:
        """What the network reads. A waveform encoder's frame is one sample."""
        if self._chunk_seconds:
            return chunked_mel(self._extractor, samples, self._chunk_seconds)
        if self.is_whisper:
            return whisper_mel(self._extractor, samples)
        return self._extractor(samples, sampling_rate=self.sample_rate)["input_values"][0][:, None]

    @torch.inference_mode()
    def features(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        device = self._network.device
        if not self.is_whisper:
            seconds = [len(clip) / self.sample_rate for clip in clips]
            # This norm would turn the padding's zeros into something that the last frames hear.
            padded_from = np.inf if getattr(self.config, "conv_pos_batch_norm", False) else 0
            return in_batches(self._waveform_features, clips, seconds, device, padded_from)
        size, full = self.config.max_source_positions, self._extractor.chunk_length
        if self._chunk_seconds:
            size, full = size * self._chunk_seconds // full, self._chunk_seconds
        by_clip = [torch.from_numpy(self.inputs(clip)).split(size) for clip in clips]
        windows = [window for own in by_clip for window in own]
        seconds = [full * len(window) / size if self._trim else full for window in windows]
        outputs = iter(in_batches(self._whisper_features, windows, seconds, device))
        return [np.concatenate(list(islice(outputs, len(own)))) for own in by_clip]

    def _waveform_features(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        network, frames = self._network, []
        for clip in clips:  # One at a time, since the convolutions' norm may span the whole clip.
            clip = np.pad(clip, (0, max(0, receptive_field(self.config) - len(clip))))
            samples = torch.from_numpy(self.inputs(clip).T).to(network.device)
            frames.append(network.feature_extractor(samples)[0].T)
        padded, is_real = _padded(frames)
        hidden = network.feature_projection(padded)
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden  # HuBERT's is no tuple.
        with warnings.catch_warnings():  # Of the types of the masks that WavLM makes.
            warnings.filterwarnings("ignore", "Support for mismatched key_padding_mask")
            hidden = network.encoder(hidden, attention_mask=is_real).last_hidden_state
        return _unpadded(hidden, frames)

    def _whisper_features(self, windows: Sequence[Tensor]) -> list[np.ndarray]:
        network, lengths = self._network, list(map(len, windows))
        packed = PackedWhisperEncoder(network, lengths, self._trim, network.device)
        embedded = packed.embed(torch.cat(list(windows)).to(network.device))
        hidden, is_real = _padded(embedded[0].split(packed.lengths))
        mask = None if is_real is None else torch.where(is_real, 0.0, -torch.inf)[:, None, None]
        for layer in network.layers:
            hidden = layer(hidden, mask)
        return _unpadded(network.layer_norm(hidden), windows)


def _padded(clips: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    """(clips, frames, width), and which frames are the clips' own; None if all are."""
    padded, lengths = pad_sequence(list(clips), batch_first=True), list(map(len, clips))
    is_real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return padded, None if is_real.all() else is_real.to(padded.device)


def _unpadded(hidden: Tensor, clips: Sequence[Tensor]) -> list[np.ndarray]:
    rows = zip(hidden.cpu().numpy(), clips, strict=True)
    return [row[: len(clip)].copy() for row, clip in rows]  # A view would keep the padding.
