"""Pretrained speech encoders: loading one, copying it, and running the copy on a clip."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from speechlm.config.schema import BadSetting
from speechlm.threads import fit_threads
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.whisper_encoder import PackedWhisperEncoder, whisper_mel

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


def copy_encoder(model: str, hf_config: Any, directory: Path, *, weights: bool = True) -> None:
    AutoFeatureExtractor.from_pretrained(model).save_pretrained(directory)
    if weights:
        network = pretrained.source_network(model, hf_config)
        encoder = network.encoder if hf_config.model_type == "whisper" else network
        encoder.save_pretrained(directory)
    else:
        hf_config.save_pretrained(directory)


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
        self, directory: Path, layer: int | None, *, weights: bool = True, trim: bool = False
    ) -> None:
        with pretrained.quiet():
            self._extractor = AutoFeatureExtractor.from_pretrained(directory, local_files_only=True)
            self.config = AutoConfig.from_pretrained(directory, local_files_only=True)
        self.sample_rate: int = self._extractor.sampling_rate
        self.is_whisper, self._trim = self.config.model_type == "whisper", trim
        if weights and self.is_whisper:
            self._network = pretrained.copied_network(directory, WhisperEncoder)
        elif weights:
            self._network = pretrained.copied_network(directory)
            if layer is not None:
                remove_last_norm(self._network)

    def inputs(self, samples: np.ndarray) -> np.ndarray:
        """What the network reads. A waveform encoder's frame is one sample."""
        if self.is_whisper:
            return whisper_mel(self._extractor, samples)
        return self._extractor(samples, sampling_rate=self.sample_rate)["input_values"][0][:, None]

    @torch.inference_mode()
    def features(self, samples: np.ndarray) -> np.ndarray:
        fit_threads()
        network, device = self._network, self._network.device
        if not self.is_whisper:
            samples = np.pad(samples, (0, max(0, receptive_field(self.config) - len(samples))))
            batch = torch.from_numpy(self.inputs(samples).T).to(device)
            return network(batch).last_hidden_state[0].cpu().numpy()
        outputs = []
        for mel in torch.from_numpy(self.inputs(samples)).split(self.config.max_source_positions):
            encoder = PackedWhisperEncoder(network, [len(mel)], self._trim, device)
            outputs.append(encoder.without_padding(encoder.encode(mel.to(device))))
        return torch.cat(outputs).cpu().numpy()
