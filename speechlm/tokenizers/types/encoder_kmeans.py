"""Tokens from k-means over one layer of a pretrained speech encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from speechlm.config.schema import setting
from speechlm.config.tokenizers import AudioConfig
from speechlm.registry import register
from speechlm.tokenizers.base import AudioTokenizer, Clips, Forecast, TokenSpace
from speechlm.tokenizers.common.kmeans import fit_codebook, nearest, sample_frames

ENCODER = "encoder"
CODEBOOK = "codebook.safetensors"


@dataclass(frozen=True, kw_only=True)
class EncoderKMeansConfig(AudioConfig):
    """K-means over one layer of a pretrained speech encoder. For input only."""

    CAN_DECODE = False
    runs_network = True
    model: str = "facebook/wav2vec2-base-960h"
    """A hub name or a folder."""
    layer: int = setting(6, low=0)
    """The hidden state to cluster; 0 is the input of the first transformer layer."""
    codebook_size: int = setting(500, low=2, high=65536)
    """Number of clusters."""
    deduplicate: bool = False
    """Collapse each run of equal tokens into one."""

    @property
    def keeps_time(self) -> bool:
        return not self.deduplicate


@register("encoder_kmeans")
class EncoderKMeansTokenizer(AudioTokenizer):
    Config = EncoderKMeansConfig

    def __init__(self, config: EncoderKMeansConfig, directory: Path) -> None:
        from speechlm.tokenizers.common.speech_encoders import CopiedEncoder

        self._encoder = CopiedEncoder(directory / ENCODER, config.layer)
        self._codebook = load_file(directory / CODEBOOK)["codebook"]
        self._deduplicate = config.deduplicate
        self.sample_rate = self._encoder.sample_rate
        self.space = TokenSpace(modality="audio", streams=1, codebook_size=config.codebook_size)

    @classmethod
    def forecast(cls, config: EncoderKMeansConfig) -> Forecast:
        from speechlm.tokenizers.common import speech_encoders

        network, rate = speech_encoders.forecast_encoder(config, speech_encoders.WAVEFORM_KINDS)
        size = config.codebook_size
        space = TokenSpace(modality="audio", streams=1, codebook_size=size, frame_rate=rate)
        return Forecast(space, network.num_parameters())

    @classmethod
    def train(cls, config: EncoderKMeansConfig, data: Clips, directory: Path) -> None:
        from speechlm.tokenizers.common import speech_encoders

        speech_encoders.copy_encoder(config, directory / ENCODER, speech_encoders.WAVEFORM_KINDS)
        encoder = speech_encoders.CopiedEncoder(directory / ENCODER, config.layer)
        features = (encoder.features([clip])[0] for clip in data(encoder.sample_rate))
        frames = sample_frames(features, config.codebook_size)
        save_file({"codebook": fit_codebook(frames, config.codebook_size)}, directory / CODEBOOK)

    def encode(self, value: np.ndarray) -> np.ndarray:
        return self.encode_batch([value])[0]

    def encode_batch(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(map(self._tokens, self._encoder.features(values)))

    def _tokens(self, features: np.ndarray) -> np.ndarray:
        tokens = nearest(features, self._codebook)
        if self._deduplicate:
            tokens = tokens[np.diff(tokens, prepend=-1) != 0]
        return tokens.astype(np.int32)[:, None]
