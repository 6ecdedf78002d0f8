"""Training a tokenizer into a folder, and opening it again."""

import importlib
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from speechlm.config.schema import BadSetting, from_plain, to_plain
from speechlm.config.tokenizers import TokenizerConfig
from speechlm.errors import UserError
from speechlm.storage import read_versioned, write_json
from speechlm.tokenizers.base import (
    CODEBOOKS,
    TABLES,
    AudioTokenizer,
    Clips,
    Texts,
    Tokenizer,
    TokenSpace,
)

FORMAT_VERSION = 2
HEADER = "tokenizer.json"

# By name, because some of these modules import torch.
CLASSES = {
    "sentencepiece": "text.SentencePieceTokenizer",
    "pretrained": "pretrained_text.PretrainedTextTokenizer",
    "whisper_language": "pretrained_text.WhisperLanguageTokenizer",
    "label": "text.LabelTokenizer",
    "dmel": "mel_codes.DMelTokenizer",
    "log_mel": "log_mel.LogMelTokenizer",
    "residual_mel": "mel_codes.ResidualMelTokenizer",
    "encoder_kmeans": "encoder_kmeans.EncoderKMeansTokenizer",
    "encoder": "encoder.EncoderTokenizer",
    "codec": "codec.CodecTokenizer",
    "espnet_codec": "espnet_codec.EspnetCodecTokenizer",
}


def _class_of(config: TokenizerConfig) -> type[Tokenizer]:
    module, name = CLASSES[config.type].split(".")
    return getattr(importlib.import_module(f"speechlm.tokenizers.{module}"), name)


def train_tokenizer(
    name: str, config: TokenizerConfig, data: Texts | Clips, directory: Path
) -> Tokenizer:
    """Fill the empty `directory`. `name` is the tokenizer's key in the config, for messages."""
    kind = _class_of(config)
    try:
        kind.train(config, data, directory)
    except BadSetting as error:
        raise BadSetting(("tokenizers", name, *error.path), error.problem) from None
    tokenizer = kind(config, directory)
    space = replace(tokenizer.space, frame_rate=_frame_rate(tokenizer))
    header = {"config": to_plain(config), "space": to_plain(space)}
    write_json(directory / HEADER, {"format_version": FORMAT_VERSION, **header})
    return tokenizer


def _frame_rate(tokenizer: Tokenizer) -> float | None:
    if not isinstance(tokenizer, AudioTokenizer):
        return None
    # Two lengths, so that what a tokenizer adds or loses at the edges cancels.
    noise = np.random.default_rng(0).normal(0, 0.1, 7 * tokenizer.sample_rate).astype(np.float32)
    long, short = (len(tokenizer.encode(clip)) for clip in (noise, noise[: tokenizer.sample_rate]))
    return (long - short) / 6


def load_tokenizer(directory: Path) -> Tokenizer:
    plain = read_versioned(directory / HEADER, FORMAT_VERSION)["config"]
    kind = next(kind for kind in get_args(TokenizerConfig) if kind.type == plain["type"])
    config = from_plain(kind, plain, stored=True)
    try:
        return _class_of(config)(config, directory)
    except (SafetensorError, RuntimeError) as error:
        raise UserError(
            f"the tokenizer in {directory} is damaged ({error}). Copy it again; "
            "in dump/, delete it and run stage 3."
        ) from None


def read_code_vectors(directory: Path) -> np.ndarray | None:
    """(streams, codebook_size, features): what each token stands for, if the tokenizer knows."""
    path = directory / TABLES
    return load_file(path).get(CODEBOOKS) if path.is_file() else None


def read_space(directory: Path) -> TokenSpace:
    return TokenSpace(**read_versioned(directory / HEADER, FORMAT_VERSION)["space"])
