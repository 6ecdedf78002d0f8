"""Continuous audio input: a frozen encoder's features, or what a trainable encoder reads."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from speechlm.config.schema import setting
from speechlm.config.tokenizers import AudioConfig
from speechlm.registry import register
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.base import AudioTokenizer, Clips, TokenSpace

ENCODER = "encoder"


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(AudioConfig):
    """A speech encoder's continuous output, through a projector. For input only."""

    CONTINUOUS = True
    CAN_DECODE = False
    NEEDS_TRAINING_SET = False
    model: str
    """A hub name or a folder: Whisper, wav2vec2, HuBERT or WavLM."""
    layer: int | None = setting(None, low=0)
    """Keep this many of its transformer layers. Unset: all."""
    stack: int = setting(1, low=1, high=64)
    """Frames joined into one position of the sequence."""
    trainable: bool = False
    """Train it with the model. Otherwise stage 4 stores its features, once."""
    trim: bool = False
    """Whisper's encoder only: each utterance at its own length, not padded to 30 s."""

    @property
    def runs_network(self) -> bool:
        return not self.trainable  # Otherwise stage 4 stores only its input.

    @property
    def trains_encoder(self) -> bool:
        return self.trainable


@register("encoder")
class EncoderTokenizer(AudioTokenizer):
    Config = EncoderConfig

    def __init__(self, config: EncoderConfig, directory: Path) -> None:
        from transformers import AutoConfig, AutoFeatureExtractor

        from speechlm.tokenizers import speech_encoders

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
        from transformers import AutoFeatureExtractor

        from speechlm.tokenizers import speech_encoders

        with pretrained.loading_source(config.model):
            hf_config = speech_encoders.encoder_config(
                config.model, config.layer, speech_encoders.KINDS
            )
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
        from speechlm.tokenizers import speech_encoders

        return speech_encoders.whisper_mel(self._extractor, samples)

    def _waveform(self, samples: np.ndarray) -> np.ndarray:
        size = max(1, -(-len(samples) // self.space.streams)) * self.space.streams
        padded = np.pad(samples, (0, size - len(samples)))
        scaled = self._extractor(padded, sampling_rate=self.sample_rate)["input_values"][0]
        return np.reshape(scaled, (-1, self._width))
