"""Training a tokenizer into a folder, and opening it again."""

from dataclasses import fields, replace
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from speechlm.config.schema import BadSetting, UnknownName, from_plain, to_plain
from speechlm.config.tokenizers import AudioConfig, TokenizerConfig
from speechlm.errors import UserError
from speechlm.registry import TOKENIZERS
from speechlm.storage import read_versioned, write_json
from speechlm.tokenizers.base import (
    CODEBOOKS,
    HEADER,
    TABLES,
    AudioTokenizer,
    Clips,
    Texts,
    Tokenizer,
    TokenSpace,
)
from speechlm.tokenizers.preprocessing import (
    AudioPreprocessing,
    Preprocessing,
    normalized,
    preprocessed,
    preprocessed_clips,
)
from speechlm.tokenizers.pretrained import cause

FORMAT_VERSION = 3


def _open(config: TokenizerConfig, directory: Path) -> Tokenizer:
    tokenizer = TOKENIZERS[config.type](config, directory)
    if isinstance(config, AudioConfig) and (config.trim_silence or config.normalize_loudness):
        prepare = partial(preprocessed, rate=tokenizer.sample_rate, config=config)
        return AudioPreprocessing(tokenizer, prepare)
    if config.MODALITY == "text" and config.text_normalizer:
        return Preprocessing(tokenizer, partial(normalized, normalizer=config.text_normalizer))
    return tokenizer


def train_tokenizer(
    name: str,
    config: TokenizerConfig,
    data: Texts | Clips,
    directory: Path,
    source: Path | None = None,
) -> Tokenizer:
    """Fill the empty `directory`. `name` is the tokenizer's key in the config, for messages.

    `source` holds the tokenizer of a model that is trained further. It is kept, and extended.
    """
    kind = TOKENIZERS[config.type]
    if isinstance(config, AudioConfig) and callable(data):
        data = preprocessed_clips(data, config)
    elif (normalizer := config.text_normalizer) and not callable(data):
        data = filter(None, (normalized(text, normalizer) for text in data))
    try:
        if source is None:
            kind.train(config, data, directory)
        else:
            _check_same(config, _read_config(source), kind.ADJUSTABLE)
            load_tokenizer(source)  # It stops if that is damaged.
            kind.extend(config, data, source, directory)
        tokenizer = _open(config, directory)
    except BadSetting as error:
        raise BadSetting(("tokenizers", name, *error.path), error.problem) from None
    space = replace(tokenizer.space, frame_rate=_frame_rate(config, tokenizer))
    if (space.modality, space.continuous) != (config.MODALITY, config.CONTINUOUS):
        raise UserError(
            f"{kind.plugin}: the Config of {kind.__name__} must agree with its space. Give it "
            f"MODALITY = {space.modality!r} and CONTINUOUS = {space.continuous}."
        )
    header = {"config": to_plain(config), "space": to_plain(space)}
    write_json(directory / HEADER, {"format_version": FORMAT_VERSION, **header})
    return tokenizer


def _check_same(config: TokenizerConfig, old: TokenizerConfig, adjustable: tuple[str, ...]) -> None:
    # Field by field: the plain form of a whole config leaves some defaults out.
    now, was = (
        {field.name: to_plain(getattr(one, field.name)) for field in fields(one)}
        for one in (config, old)
    )
    adjustable += ("text_normalizer",)
    if now.get("vocoder_steps") == 0:  # Griffin-Lim decodes the same tokens.
        adjustable += ("vocoder_steps",)
    if old.trains_encoder:  # Its weights come with the source's.
        adjustable += ("model",)
    for key, value in now.items():  # The type comes first.
        # An export knows a model's folder by its name alone.
        same_model = key == "model" and Path(str(value)).name == Path(str(was[key])).name
        if value != was[key] and not same_model and key not in adjustable:
            raise BadSetting(
                (key,),
                f"is {value!r}, but the model in train.init_from was trained with "
                f"{was[key]!r}, and would not understand other tokens. Remove the setting, "
                "or train.init_from.",
            )


def _frame_rate(config: TokenizerConfig, tokenizer: Tokenizer) -> float | None:
    if not isinstance(tokenizer, AudioTokenizer):
        return None
    if tokenizer.space.frame_rate and not config.NEEDS_TRAINING_SET:
        return tokenizer.space.frame_rate  # It may pad to whole chunks, and so mislead a trial.
    # Two lengths, so that what a tokenizer adds or loses at the edges cancels.
    noise = np.random.default_rng(0).normal(0, 0.1, 7 * tokenizer.sample_rate).astype(np.float32)
    long, short = (len(tokenizer.encode(clip)) for clip in (noise, noise[: tokenizer.sample_rate]))
    return (long - short) / 6


def _read_config(directory: Path) -> TokenizerConfig:
    plain = read_versioned(directory / HEADER, FORMAT_VERSION)["config"]
    try:
        return from_plain(TokenizerConfig, plain, stored=True)
    except UnknownName:
        raise UserError(
            f"the tokenizer in {directory} has the type {plain.get('type')!r}, which speechlm "
            "lacks. Load the plug-in that registers it: under `plugins:` in a config, with "
            "--plugin, or by importing it."
        ) from None


def load_tokenizer(directory: Path) -> Tokenizer:
    config = _read_config(directory)
    try:
        return _open(config, directory)
    except UserError:
        raise
    except Exception as error:  # The libraries that read its files share no narrower class.
        raise UserError(
            f"the tokenizer in {directory} is damaged ({cause(error)}). Copy it again; "
            "in dump/, delete it and run stage 3."
        ) from error


def read_code_vectors(directory: Path) -> np.ndarray | None:
    """(streams, codebook_size, features): what each token stands for, if the tokenizer knows."""
    path = directory / TABLES
    return load_file(path).get(CODEBOOKS) if path.is_file() else None


def read_space(directory: Path) -> TokenSpace:
    return TokenSpace(**read_versioned(directory / HEADER, FORMAT_VERSION)["space"])
