"""Telling each frame of speech where in its text it is.

A small model is very slow to learn that by attention, and meanwhile repeats and skips words. So the
text is spread over the frames, each token by its usual duration, and a row also embeds the token
that is due, the next one, and how far into its time it is. The model still reads the whole text.

With forced alignment, training is told where each token and each pause really is, and a token's
phases are the aligner's states: its closure, its burst and so on. The model then learns to follow
the pace, and not to second-guess it. In generation each state lasts as long as it usually does.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from speechlm.sequence.alignment import Aligner, Reading, neighbour_vectors
from speechlm.sequence.delay import EMPTY
from speechlm.sequence.vocabulary import (
    PACE_STATES,
    PACE_TEXT_BLOCKS,
    PAD,
    PHASES,
    Pace,
    Vocabulary,
)

# A token's duration is drawn towards the mean as if by this many more occurrences.
PRIOR_COUNT = 4
# An aligner is fitted whenever training starts, to about this many frames.
ALIGNER_FRAMES = 200_000


def pace_rows(
    vocabulary: Vocabulary,
    task: str,
    text: np.ndarray,
    frames: int,
    rows: int,
    speech: np.ndarray | None = None,
) -> np.ndarray:
    """(rows, 3 or 4) ids, for speech of `frames` frames that says the (tokens,) `text`.

    Training knows the (frames, streams) `speech`, with which the text may then be aligned.
    """
    # A hidden token is -1, and so gets the last class, the end's, whose duration is the mean.
    classes, pace = vocabulary.ctc_classes[np.append(text, [EMPTY])], vocabulary.paces[task]
    hidden, times = np.append(text == EMPTY, False), np.arange(rows) + 0.5
    if speech is not None and task in vocabulary.aligners and len(text) and not hidden.any():
        bounds = vocabulary.aligners[task].bounds(_reading(pace, classes[:-1], speech))
    else:
        bounds, length = _usual_bounds(pace, classes[:-1])
        times = times / frames * length
    # A pause comes before the phases of each token, and after the last.
    reached, phases = np.divmod(np.searchsorted(bounds.ravel(), times, "right"), bounds.shape[1])
    is_pause, phases = phases == 0, phases - 1
    # In a pause, as after the text, the end is due.
    due, following = np.where(is_pause, len(text), reached), reached + ~is_pause
    columns = [
        np.where(hidden[places], PAD, vocabulary.blocks[block].start + classes[places])
        for places, block in zip((due, following), PACE_TEXT_BLOCKS, strict=True)
    ]
    columns.append(np.where(is_pause, PAD, vocabulary.blocks["pace:phase"].start + phases))
    if pace.states is not None:
        states = vocabulary.blocks[PACE_STATES].start + classes[due] * PHASES + phases
        columns.append(np.where(is_pause | hidden[due], PAD, states))
    return np.column_stack(columns)


def _usual_bounds(pace: Pace, classes: np.ndarray) -> tuple[np.ndarray, float]:
    """For each token, the start of each phase and last its end; and the length of the whole."""
    durations = pace.durations(classes)
    lead = 0 if pace.pause is None else max(pace.lead, 0)
    ends = np.cumsum([0, *durations]) + lead / 2
    margins = np.minimum((pace.pause or 0) / 2, durations / 4)
    shares = np.arange(PHASES + 1) / PHASES
    if pace.states is not None:
        own = [[0, *pace.states[one]] for one in classes.tolist()]
        shares = np.reshape(own, (len(classes), len(pace.states[0]) + 1))
    firsts, lasts = (ends[:-1] + margins)[:, None], (ends[1:] - margins)[:, None]
    return firsts * (1 - shares) + lasts * shares, ends[-1] + lead / 2


def expected_frames(vocabulary: Vocabulary, task: str, conditions: Sequence[Any]) -> int:
    text, voice = text_and_voice(vocabulary, conditions)
    pace = vocabulary.paces[task]
    frames = pace.lead + pace.durations(vocabulary.ctc_classes[text]).sum()
    return max(1, round(frames * pace.voices.get(voice, 1)))


def text_and_voice(vocabulary: Vocabulary, conditions: Sequence[Any]) -> tuple[np.ndarray, str]:
    """Of some segments: the last text, and the values of the labels."""
    text = next(one.tokens[:, 0] for one in reversed(conditions) if one.tokenizer == "text")
    labels = (one for one in conditions if vocabulary.spaces[one.tokenizer].modality == "label")
    return text, " ".join(str(one.tokens[0, 0]) for one in labels)


def fit_pace(vocabulary: Vocabulary, examples: Sequence[Sequence[Any]]) -> Pace:
    """Least squares from the tokens of each example's text to the frames of its speech."""
    from scipy import sparse
    from scipy.sparse.linalg import lsqr

    texts, voices = zip(*(text_and_voice(vocabulary, one[:-1]) for one in examples), strict=True)
    frames = np.array([len(one[-1].tokens) for one in examples])
    sizes = np.array([len(text) for text in texts])
    names, speakers = np.unique(voices, return_inverse=True)
    mean = frames.sum() / sizes.sum()
    factors = np.bincount(speakers, frames) / np.bincount(speakers, mean * sizes)

    # The last column is the silence around the text.
    last = int(vocabulary.ctc_classes[-1])
    columns = np.concatenate([np.append(vocabulary.ctc_classes[text], last) for text in texts])
    owners = np.arange(len(texts)).repeat(sizes + 1)
    counts = sparse.coo_array((np.ones(len(columns)), (owners, columns)), (len(texts), last + 1))
    changes = lsqr(counts.tocsr(), frames / factors[speakers] - mean * sizes, PRIOR_COUNT**0.5)[0]
    # Rounded, so that the last bits of a machine's arithmetic change no example.
    usual = np.append(np.maximum(mean + changes[:-1], mean / 4), mean).round(1).clip(min=0.1)
    voiced = dict(zip(names.tolist(), factors.round(2).tolist(), strict=True))
    return Pace(usual.tolist(), round(float(changes[-1]), 1), voiced)


def fit_aligner(
    vocabulary: Vocabulary,
    pace: Pace,
    examples: Sequence[Sequence[Any]],
    vectors: np.ndarray | None,
) -> tuple[Aligner, Pace]:
    """With the pace that its alignments tell. `vectors` are those of the speech's codes."""
    stride = -(-sum(len(one[-1].tokens) for one in examples) // ALIGNER_FRAMES)
    readings = [
        _reading(pace, vocabulary.ctc_classes[text], one[-1].tokens)
        for one in examples[::stride]
        if len(text := text_and_voice(vocabulary, one[:-1])[0])
    ]
    space = vocabulary.spaces[examples[0][-1].tokenizer]
    if space.channels:  # Each token is the level of its own channel.
        levels = np.arange(space.codebook_size, dtype=np.float32)[:, None]
        vectors = np.eye(space.streams, dtype=np.float32)[:, None] * levels
    elif vectors is None:
        vectors = neighbour_vectors(readings, space.codebook_size)
    aligner = Aligner.fit(readings, int(vocabulary.ctc_classes[-1]), vectors)
    return aligner, _measured(pace, aligner, readings)


def _measured(pace: Pace, aligner: Aligner, readings: Sequence[Reading]) -> Pace:
    """An alignment tells the durations far better than whole lengths do."""
    bounds = [aligner.bounds(one) for one in readings]
    pauses = np.concatenate([one[1:, 0] - one[:-1, -1] for one in bounds])
    pause, size = pauses.sum() / max(len(pauses), 1), len(pace.usual)
    classes, said = np.concatenate([one.classes for one in readings]), np.diff(np.vstack(bounds))
    totals = np.tile(said.mean(axis=0), (size, 1))
    np.add.at(totals, classes, said)
    ends = totals.cumsum(axis=1) / (np.bincount(classes, minlength=size)[:, None] + 1)
    silence = sum(len(one.tokens) for one in readings) - said.sum() - pauses.sum()
    lead, pause = (round(float(one), 1) for one in (silence / len(readings) - pause, pause))
    usual, states = (ends[:, -1] + pause).round(1).clip(min=0.1), (ends / ends[:, -1:]).round(2)
    return Pace(usual.tolist(), lead, pace.voices, pause, states.tolist())


def _reading(pace: Pace, classes: np.ndarray, speech: np.ndarray) -> Reading:
    ends = np.cumsum([0, *pace.durations(classes)])
    return Reading(classes, speech, ends / max(ends[-1], 1e-9) * len(speech))
