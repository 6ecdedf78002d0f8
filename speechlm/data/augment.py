"""Augmentation of input audio, on its tokens. It never changes an example's length."""

import numpy as np

from speechlm.config import AugmentConfig
from speechlm.sequence.builder import Segment, hidden_value, hide_conditions
from speechlm.sequence.task import ASSISTANT
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.tokenizers.base import TokenSpace

# Frames between the points at which a time warp may change speed.
WARP_KNOT_FRAMES = 6


def augment(
    segments: list[Segment],
    vocabulary: Vocabulary,
    config: AugmentConfig,
    change_audio: bool,
    generator: np.random.Generator,
) -> list[Segment]:
    speaks = vocabulary.spaces[segments[-1].tokenizer].modality == "audio"
    if speaks and generator.random() < config.condition_dropout:
        return hide_conditions(segments)
    changed = []
    for segment in segments:
        space = vocabulary.spaces[segment.tokenizer]
        if change_audio and space.modality == "audio" and segment.role != ASSISTANT:
            segment = segment._replace(tokens=_change(segment.tokens, space, config, generator))
        changed.append(segment)
    return changed


def _change(
    tokens: np.ndarray, space: TokenSpace, config: AugmentConfig, generator: np.random.Generator
) -> np.ndarray:
    frames = len(tokens)
    # dMel may stack several mel frames in a row; they are warped one by one.
    steps = tokens.reshape(-1, space.channels or space.streams)
    if config.time_warp:
        knots = frames // WARP_KNOT_FRAMES + 2
        times = np.cumsum(1 + config.time_warp * generator.uniform(-1, 1, knots + 1))
        times = (times - times[0]) * ((len(steps) - 1) / (times[-1] - times[0]))
        source = np.interp(np.linspace(0, knots, len(steps)), np.arange(knots + 1), times)
        steps = steps[np.rint(source).astype(np.intp)]
    if space.channels:
        steps = _change_spectrum(steps, space, config, generator)
    tokens = steps.reshape(tokens.shape)
    if config.time_mask:
        span = config.time_mask_frames
        starts = generator.random(frames) < config.time_mask / span
        hidden = np.convolve(starts, np.ones(span, bool))[:frames]
        tokens = np.where(hidden[:, None], hidden_value(tokens), tokens)
    return tokens


def _change_spectrum(
    levels: np.ndarray, space: TokenSpace, config: AugmentConfig, generator: np.random.Generator
) -> np.ndarray:
    channels = levels.shape[1]
    if config.channel_shift:
        shift = generator.integers(-config.channel_shift, config.channel_shift + 1)
        levels = levels.take(np.arange(channels) + shift, axis=1, mode="clip")
    if config.level_shift and not space.continuous:
        shift = generator.integers(-config.level_shift, config.level_shift + 1)
        levels = (levels + shift).clip(0, space.codebook_size - 1)
    if config.channel_mask:
        width = generator.integers(int(config.channel_mask * channels) + 1)
        first = generator.integers(channels - width + 1)
        levels = levels.copy()
        levels[:, first : first + width] = hidden_value(levels)
    return levels
