"""Augmentation of tokens while they are loaded. It never changes an example's length."""

import numpy as np

from speechlm.config import AugmentConfig
from speechlm.data.microphones import recorded_otherwise
from speechlm.sequence.builder import Segment, TokenSequence, hidden_value, hide_conditions
from speechlm.sequence.delay import EMPTY
from speechlm.sequence.task import ASSISTANT
from speechlm.sequence.vocabulary import PAD, Vocabulary
from speechlm.tokenizers.base import TokenSpace

# Frames between the points at which a time warp may change speed.
WARP_KNOT_FRAMES = 6
EQUALIZER_RIPPLES = 32


def augment(
    segments: list[Segment],
    vocabulary: Vocabulary,
    config: AugmentConfig,
    change_audio: bool,
    generator: np.random.Generator,
    voice: str | None = None,
) -> list[Segment]:
    """`voice` is the tokenizer of the prompt, if the task copies one."""
    speaks = vocabulary.spaces[segments[-1].tokenizer].modality == "audio"
    if speaks and generator.random() < config.condition_dropout:
        return hide_conditions(segments, voice)
    if voice and change_audio and config.equalize:
        segments = _equalized(segments, vocabulary, config.equalize, generator)
    changed, source = [], None
    for segment in segments:
        space = vocabulary.spaces[segment.tokenizer]
        if change_audio and space.modality == "audio" and segment.role != ASSISTANT:
            tokens, source = _change(segment.tokens, space, config, generator)
            segment = segment._replace(tokens=tokens)
        elif (times := segment.times) is not None and source is not None:  # Words move along.
            bounds = np.interp(times.bounds, source, np.linspace(0, len(tokens), len(source)))
            segment = segment._replace(times=times._replace(bounds=bounds))
        changed.append(segment)
    return changed


def _equalized(
    segments: list[Segment], vocabulary: Vocabulary, spread: float, generator: np.random.Generator
) -> list[Segment]:
    """The same filter on all dMel, so that only the prompt tells how the target sounds."""
    ripples = np.arange(1, EQUALIZER_RIPPLES + 1)
    sizes = generator.normal(0, spread, len(ripples)) / np.sqrt(ripples * (0.5 / ripples).sum())
    changed = []
    for segment in segments:
        space = vocabulary.spaces[segment.tokenizer]
        if space.channels and not space.continuous:
            heights = (np.arange(space.channels) + 0.5) / space.channels
            top = space.codebook_size - 1
            gains = top * sizes @ np.cos(np.pi * ripples[:, None] * heights)
            levels = segment.tokens + np.resize(gains, space.streams)
            levels += generator.uniform(-0.5, 0.5, levels.shape)  # Or small gains round away.
            segment = segment._replace(tokens=np.rint(levels).clip(0, top).astype(np.int64))
        changed.append(segment)
    return changed


def mask_spans(
    sequence: TokenSequence, config: AugmentConfig, generator: np.random.Generator
) -> TokenSequence:
    """Hide spans of the targets from what follows them, as dMel does. The labels stay."""
    if not config.span_mask or generator.random() >= config.span_mask_probability:
        return sequence
    streams = np.zeros(sequence.length + 1, np.intp)  # How many to hide, in each row.
    for target in sequence.targets if sequence.autoregressive else sequence.targets[:-1]:
        # The last label only ends the target.
        [rows] = (target.cells != EMPTY).any(axis=1).nonzero()
        rows = rows[:-1][_spans(len(rows[:-1]), config, generator)]
        streams[target.first_row + 1 + rows] = target.cells.shape[1]
    ends = np.cumsum([len(block) for block in sequence.blocks])
    blocks = [
        np.where(np.arange(block.shape[1]) < hidden[:, None], PAD, block)
        for block, hidden in zip(sequence.blocks, np.split(streams, ends), strict=False)
    ]
    return sequence._replace(blocks=blocks)


def _spans(length: int, config: AugmentConfig, generator: np.random.Generator) -> np.ndarray:
    """T5's span corruption: the hidden tokens and the others are each cut at random places."""
    hidden = min(round(length * config.span_mask), length - 1)
    if hidden < 1:
        return np.zeros(length, bool)
    count = min(max(round(hidden / config.span_mask_tokens), 1), length - hidden)

    def lengths(total: int) -> np.ndarray:
        cuts = np.sort(generator.choice(total - 1, count - 1, replace=False)) + 1
        return np.diff([0, *cuts, total])

    runs = np.column_stack([lengths(length - hidden), lengths(hidden)]).ravel()
    # Turned by a random amount, or the first token would never be hidden, and the last always.
    return np.roll(np.tile([False, True], count).repeat(runs), generator.integers(length))


def _change(
    tokens: np.ndarray, space: TokenSpace, config: AugmentConfig, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray | None]:
    """Also, if time is warped, the old frames from which evenly spaced moments come."""
    frames, moments = len(tokens), None
    # dMel may stack several mel frames in a row; they are warped one by one.
    steps = tokens.reshape(-1, space.channels or space.streams)
    if config.time_warp:
        knots = frames // WARP_KNOT_FRAMES + 2
        times = np.cumsum(1 + config.time_warp * generator.uniform(-1, 1, knots + 1))
        times = (times - times[0]) * ((len(steps) - 1) / (times[-1] - times[0]))
        source = np.interp(np.linspace(0, knots, len(steps)), np.arange(knots + 1), times)
        steps = steps[np.rint(source).astype(np.intp)]
        moments = times * (frames / max(times[-1], 1))
    if config.gain_db or config.hiss:
        steps = recorded_otherwise(steps, config, generator)
    fill: float | np.generic = hidden_value(tokens)
    if space.channels:
        steps = _shift(steps, space, config, generator)
        if config.mask_with_mean:
            fill = steps.dtype.type(steps.mean() if space.continuous else steps.mean().round())
        if config.channel_mask:
            widest = int(config.channel_mask * space.channels)
            hidden = _bands(space.channels, config.channel_masks, widest, generator)
            steps = np.where(hidden, fill, steps)
    tokens = steps.reshape(tokens.shape)
    if config.time_mask:
        span = config.time_mask_frames
        if config.time_masks:
            widest = min(span, int(config.time_mask * frames))
            hidden = _bands(frames, config.time_masks, widest, generator)
        else:
            starts = generator.random(frames) < config.time_mask / span
            hidden = np.convolve(starts, np.ones(span, bool))[:frames]
        tokens = np.where(hidden[:, None], fill, tokens)
    return tokens, moments


def _bands(size: int, count: int, widest: int, generator: np.random.Generator) -> np.ndarray:
    hidden = np.zeros(size, bool)
    for _ in range(count):
        width = generator.integers(widest + 1)
        first = generator.integers(size - width + 1)
        hidden[first : first + width] = True
    return hidden


def _shift(
    levels: np.ndarray, space: TokenSpace, config: AugmentConfig, generator: np.random.Generator
) -> np.ndarray:
    channels = levels.shape[1]
    if config.channel_shift:
        shift = generator.integers(-config.channel_shift, config.channel_shift + 1)
        levels = levels.take(np.arange(channels) + shift, axis=1, mode="clip")
    if config.level_shift and not space.continuous:
        shift = generator.integers(-config.level_shift, config.level_shift + 1)
        levels = (levels + shift).clip(0, space.codebook_size - 1)
    return levels
