"""Telling each frame of speech where in its text it is.

A small model is very slow to learn that by attention, and meanwhile repeats and skips words. So the
text is spread over the frames, each token by its usual duration, and a row also embeds the token
that is due, the next one, and how far into its time it is. The model still reads the whole text.

With forced alignment, training is told where each token and each pause really is. The model then
learns to follow the pace, and not to second-guess it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from speechlm.sequence.alignment import Aligner, Reading, neighbour_vectors
from speechlm.sequence.delay import EMPTY
from speechlm.sequence.vocabulary import PACE_TEXT_BLOCKS, PAD, PHASES, Pace, Vocabulary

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
    """(rows, 3) ids, for speech of `frames` frames that says the (tokens,) `text`.

    Training knows the (frames, streams) `speech`, with which the text may then be aligned.
    """
    # A hidden token is -1, and so gets the last class, the end's, whose duration is the mean.
    classes = vocabulary.ctc_classes[np.append(text, EMPTY)]
    hidden, times = np.append(text == EMPTY, False), np.arange(rows) + 0.5
    if speech is not None and task in vocabulary.aligners and len(text) and not hidden.any():
        bounds = vocabulary.aligners[task].bounds(_reading(vocabulary, task, text, speech)).ravel()
    else:
        bounds, length = _usual_bounds(vocabulary.paces[task], classes[:-1])
        times = times / frames * length
    moments = np.interp(
        times, np.append(0, bounds), np.append(0, np.arange(1, len(bounds) + 1) // 2)
    )
    is_pause, reached = np.searchsorted(bounds, times, "right") % 2 == 0, moments.astype(np.intp)
    # In a pause, as after the text, the end is due.
    due, following = np.where(is_pause, len(text), reached), reached + ~is_pause
    columns = []
    for places, block in zip((due, following), PACE_TEXT_BLOCKS, strict=True):
        places = np.minimum(places, len(text))
        ids = vocabulary.blocks[block].start + classes[places]
        columns.append(np.where(hidden[places], PAD, ids))
    phases = vocabulary.blocks["pace:phase"].start + (moments % 1 * PHASES).astype(np.intp)
    return np.column_stack([*columns, np.where(is_pause, PAD, phases)])


def _usual_bounds(pace: Pace, classes: np.ndarray) -> tuple[np.ndarray, float]:
    """The start and the end of each token in turn, and the length of the whole."""
    durations = pace.durations(classes)
    ends = np.cumsum([0, *durations])
    lead = 0 if pace.pause is None else max(pace.lead, 0)
    margins = np.minimum((pace.pause or 0) / 2, durations / 4)
    bounds = np.column_stack([ends[:-1] + margins, ends[1:] - margins]) + lead / 2
    return bounds.ravel(), ends[-1] + lead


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


def add_aligner(
    vocabulary: Vocabulary, task: str, examples: Sequence[Sequence[Any]], vectors: np.ndarray | None
) -> None:
    """The vocabulary has the task's pace already. `vectors` are those of the speech's codes."""
    stride = -(-sum(len(one[-1].tokens) for one in examples) // ALIGNER_FRAMES)
    readings = [
        _reading(vocabulary, task, text_and_voice(vocabulary, one[:-1])[0], one[-1].tokens)
        for one in examples[::stride]
    ]
    readings = [one for one in readings if len(one.classes)]
    if vectors is None:
        size = vocabulary.spaces[examples[0][-1].tokenizer].codebook_size
        vectors = neighbour_vectors(readings, size)
    aligner = Aligner.fit(readings, int(vocabulary.ctc_classes[-1]), vectors)
    vocabulary.aligners[task] = aligner
    vocabulary.paces[task] = _measured(vocabulary.paces[task], aligner, readings)


def _measured(pace: Pace, aligner: Aligner, readings: Sequence[Reading]) -> Pace:
    """An alignment tells the durations far better than whole lengths do."""
    bounds = [aligner.bounds(one).ravel() for one in readings]
    said, pauses = (np.concatenate([np.diff(one)[n::2] for one in bounds]) for n in (0, 1))
    pause, size = pauses.sum() / max(len(pauses), 1), len(pace.usual)
    classes = np.concatenate([one.classes for one in readings])
    totals = np.bincount(classes, said, size) + said.mean()
    usual = totals / (np.bincount(classes, minlength=size) + 1) + pause
    silence = sum(len(one.tokens) for one in readings) - sum(one[-1] - one[0] for one in bounds)
    lead, pause = (round(float(one), 1) for one in (silence / len(readings) - pause, pause))
    return Pace(usual.round(1).clip(min=0.1).tolist(), lead, pace.voices, pause)


def _reading(vocabulary: Vocabulary, task: str, text: np.ndarray, speech: np.ndarray) -> Reading:
    classes = vocabulary.ctc_classes[text]
    ends = np.cumsum([0, *vocabulary.paces[task].durations(classes)])
    return Reading(classes, speech, ends / max(ends[-1], 1e-9) * len(speech))
