"""Pretrained speech encoders, copied into a tokenizer's folder and run on one clip at a time."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import gelu
from transformers import AutoFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from speechlm.config.schema import BadSetting
from speechlm.threads import fit_threads
from speechlm.tokenizers import pretrained

WAVEFORM_KINDS = ("wav2vec2", "hubert", "wavlm")
KINDS = ("whisper", *WAVEFORM_KINDS)

# Whisper's log-mel values span at most this much, and digital silence is the least there is.
MEL_RANGE, MEL_OF_SILENCE = 2.0, -1.5
# Five minutes. The spectrum of hours at once would take gigabytes.
BLOCK_FRAMES = 15_000


def encoder_config(model: str, layer: int | None, kinds: tuple[str, ...]) -> Any:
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


def load_encoder(model: str, hf_config: Any) -> Any:
    network = pretrained.source_network(model, hf_config)
    return network.encoder if hf_config.model_type == "whisper" else network


def copy_encoder(model: str, hf_config: Any, directory: Path) -> None:
    AutoFeatureExtractor.from_pretrained(model).save_pretrained(directory)
    load_encoder(model, hf_config).save_pretrained(directory)


def receptive_field(hf_config: Any) -> int:
    """The samples behind one frame of a waveform encoder."""
    samples = 1
    for kernel, stride in zip(
        hf_config.conv_kernel[::-1], hf_config.conv_stride[::-1], strict=True
    ):
        samples = (samples - 1) * stride + kernel
    return samples


def whisper_mel(extractor: Any, samples: np.ndarray) -> np.ndarray:
    """(frames, 2 x channels): the log-mel pairs of each encoder position, until all is silence."""
    step = 2 * extractor.hop_length
    size = -(-(len(samples) + extractor.n_fft // 2) // step) * step
    if len(samples) <= extractor.n_samples:
        size = min(size, extractor.n_samples)
    options = {"padding": "longest", "truncation": False, "return_tensors": "np"}
    mel = np.empty((size // step, 2 * extractor.feature_size), np.float32)
    for first in range(0, len(mel), BLOCK_FRAMES):
        start, stop = max(0, first - 1), min(len(mel), first + BLOCK_FRAMES + 1)  # With context.
        block = samples[start * step : stop * step]
        block = np.pad(block, (0, (stop - start) * step - len(block)))
        values = extractor(block, sampling_rate=extractor.sampling_rate, **options)
        rows = values["input_features"][0].T.reshape(stop - start, -1)
        mel[first : first + BLOCK_FRAMES] = rows[first - start :][:BLOCK_FRAMES]
    return np.maximum(mel, mel.max() - MEL_RANGE, out=mel)  # A block knew only its own peak.


def pad_with_silence(mel: torch.Tensor, frames: int) -> torch.Tensor:
    """What `whisper_mel` would have given if silence had followed."""
    silence = (mel.max() - MEL_RANGE).clamp(min=MEL_OF_SILENCE)
    return torch.cat([mel, silence.expand(frames - len(mel), mel.shape[1])])


class FrozenWaveformEncoder:
    def __init__(self, directory: Path, *, last_norm: bool = False) -> None:
        self._extractor = AutoFeatureExtractor.from_pretrained(directory, local_files_only=True)
        self.sample_rate: int = self._extractor.sampling_rate
        self._network = pretrained.copied_network(directory)
        if self._network.config.do_stable_layer_norm and not last_norm:
            # Here this norm follows the top layer of the whole encoder, and suits no other.
            self._network.encoder.layer_norm = torch.nn.Identity()

    @torch.inference_mode()
    def features(self, samples: np.ndarray) -> np.ndarray:
        """(frames, hidden size)."""
        fit_threads()
        samples = np.pad(samples, (0, max(0, receptive_field(self._network.config) - len(samples))))
        batch = self._extractor(samples, sampling_rate=self.sample_rate, return_tensors="pt")
        output = self._network(batch["input_values"].to(self._network.device))
        return output.last_hidden_state[0].cpu().numpy()


class FrozenWhisperEncoder:
    def __init__(self, directory: Path, *, trim: bool) -> None:
        self._extractor = AutoFeatureExtractor.from_pretrained(directory, local_files_only=True)
        self._network = pretrained.copied_network(directory, WhisperEncoder)
        self._trim = trim

    @torch.inference_mode()
    def features(self, samples: np.ndarray) -> np.ndarray:
        """(frames, hidden size), window by window."""
        fit_threads()
        network, outputs = self._network, []
        size = network.config.max_source_positions
        for own in torch.from_numpy(whisper_mel(self._extractor, samples)).split(size):
            mel = (own if self._trim else pad_with_silence(own, size)).to(network.device)
            hidden = gelu(network.conv2(gelu(network.conv1(mel.reshape(2 * len(mel), -1).T)))).T
            hidden = (hidden + network.embed_positions.weight[: len(hidden)])[None]
            for layer in network.layers:
                hidden = layer(hidden, None)
            outputs.append(network.layer_norm(hidden)[0, : len(own)])
        return torch.cat(outputs).cpu().numpy()
