"""Tokens from k-means over one layer of a pretrained speech encoder."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from speechlm.config.tokenizers import EncoderKMeansConfig
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.base import Clips, InputOnlyTokenizer, TokenSpace
from speechlm.tokenizers.kmeans import fit_codebook, nearest, sample_frames
from speechlm.tokenizers.speech_encoders import (
    ENCODER,
    WAVEFORM_KINDS,
    FrozenWaveformEncoder,
    copy_encoder,
    encoder_config,
)

CODEBOOK = "codebook.safetensors"


class EncoderKMeansTokenizer(InputOnlyTokenizer):
    def __init__(self, config: EncoderKMeansConfig, directory: Path) -> None:
        with pretrained.loading_copy(directory):
            self._encoder = FrozenWaveformEncoder(directory / ENCODER)
            self._codebook = load_file(directory / CODEBOOK)["codebook"]
        self._deduplicate = config.deduplicate
        self.sample_rate = self._encoder.sample_rate
        self.space = TokenSpace(modality="audio", streams=1, codebook_size=config.codebook_size)

    @classmethod
    def train(cls, config: EncoderKMeansConfig, data: Clips, directory: Path) -> None:
        with pretrained.loading_source(config.model):
            hf_config = encoder_config(config.model, config.layer, WAVEFORM_KINDS)
            copy_encoder(config.model, hf_config, directory / ENCODER)
            encoder = FrozenWaveformEncoder(directory / ENCODER)
        frames = sample_frames(
            map(encoder.features, data(encoder.sample_rate)), config.codebook_size
        )
        save_file({"codebook": fit_codebook(frames, config.codebook_size)}, directory / CODEBOOK)

    def encode(self, value: np.ndarray) -> np.ndarray:
        tokens = nearest(self._encoder.features(value), self._codebook)
        if self._deduplicate:
            tokens = tokens[np.diff(tokens, prepend=-1) != 0]
        return tokens.astype(np.int32)[:, None]
