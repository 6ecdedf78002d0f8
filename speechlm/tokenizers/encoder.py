"""Continuous audio input: a frozen encoder's features, or what a trainable encoder reads."""

import math
from pathlib import Path

import numpy as np
from transformers import AutoConfig, AutoFeatureExtractor

from speechlm.config.tokenizers import EncoderConfig
from speechlm.tokenizers import pretrained, speech_encoders
from speechlm.tokenizers.base import Clips, InputOnlyTokenizer, TokenSpace
from speechlm.tokenizers.speech_encoders import ENCODER, WAVEFORM_KINDS

KINDS = ("whisper", *WAVEFORM_KINDS)


class EncoderTokenizer(InputOnlyTokenizer):
    def __init__(self, config: EncoderConfig, directory: Path) -> None:
        self._stack, copy = config.stack, directory / ENCODER
        channels = max_frames = None
        with pretrained.loading_copy(directory):
            self._extractor = AutoFeatureExtractor.from_pretrained(copy, local_files_only=True)
            hf_config = AutoConfig.from_pretrained(copy, local_files_only=True)
            is_whisper, self._width = hf_config.model_type == "whisper", hf_config.hidden_size
            if config.trainable and is_whisper:
                self._frames, channels = self._mel, hf_config.num_mel_bins
                self._width, max_frames = (
                    2 * channels,
                    hf_config.max_source_positions // config.stack,
                )
            elif config.trainable:
                self._frames, self._width = self._waveform, math.prod(hf_config.conv_stride)
            elif is_whisper:
                self._frames = speech_encoders.FrozenWhisperEncoder(copy, trim=config.trim).features
            else:
                frozen = speech_encoders.FrozenWaveformEncoder(copy, last_norm=config.layer is None)
                self._frames = frozen.features
        self.sample_rate = self._extractor.sampling_rate
        self.space = TokenSpace(
            modality="audio",
            streams=self._width * config.stack,
            codebook_size=0,
            continuous=True,
            channels=channels,
            max_frames=max_frames,
        )

    @classmethod
    def train(cls, config: EncoderConfig, data: Clips, directory: Path) -> None:
        with pretrained.loading_source(config.model):
            hf_config = speech_encoders.encoder_config(config.model, config.layer, KINDS)
            if config.trainable:  # Its weights are the model's.
                hf_config.save_pretrained(directory / ENCODER)
                AutoFeatureExtractor.from_pretrained(config.model).save_pretrained(
                    directory / ENCODER
                )
            else:
                speech_encoders.copy_encoder(config.model, hf_config, directory / ENCODER)

    def encode(self, value: np.ndarray) -> np.ndarray:
        frames = self._frames(value)
        if missing := -len(frames) % self._stack:
            frames = np.concatenate([frames, frames[[-1] * missing]])
        return frames.reshape(-1, self.space.streams).astype(np.float32, copy=False)

    def _mel(self, samples: np.ndarray) -> np.ndarray:
        return speech_encoders.whisper_mel(self._extractor, samples)

    def _waveform(self, samples: np.ndarray) -> np.ndarray:
        size = max(1, -(-len(samples) // self.space.streams)) * self.space.streams
        padded = np.pad(samples, (0, size - len(samples)))
        scaled = self._extractor(padded, sampling_rate=self.sample_rate)["input_values"][0]
        return np.reshape(scaled, (-1, self._width))
