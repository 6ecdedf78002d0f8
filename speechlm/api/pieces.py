"""Cutting a recording at its pauses into pieces that a model takes well, without its silences."""

import math
from itertools import pairwise

import numpy as np

from speechlm.api.limits import longest_seconds
from speechlm.formats.audio.activity import FRAME_RATE, Activity, quiet_cuts, stretches
from speechlm.formats.spans import joined_spans
from speechlm.models.decoder import Decoder
from speechlm.models.word_times import trims_silence
from speechlm.sequence.task import Task

USUAL_SECONDS = 30.0
"""For a model that does not tell what it was trained on."""
PAUSE_SECONDS = 1.5
"""No piece that is cut out holds so long a pause."""
# A clip may be this much longer than any in training, and still be given whole.
SLACK = 1.25
# In frames of 20 ms.
WHOLE_SILENCE = 200
"""A clip with a longer silence is not given whole."""
SHORTEST_PAUSE = 9
"""That a cut is made in."""
SHORTEST_SOUND, MARGIN = 5, 12
# Where speech is less than this above the noise, its softer words are not told from a pause.
NOISY, NOISY_MARGIN = 25 / 40, 100


def pieces_for(
    decoder: Decoder, task: Task, activity: Activity, seconds: float, pause: float
) -> list[tuple[float, float]]:
    """The start and end of each. A clip that is like those of training is one piece, as it is."""
    usual, longest = decoder.clip_seconds(task) or (USUAL_SECONDS, USUAL_SECONDS)
    space = decoder.vocabulary.spaces[task.conditions[0].tokenizer]
    window = (space.max_frames or math.inf) / (space.frame_rate or FRAME_RATE)
    most = min(window, longest_seconds(decoder, task, task.conditions[0]))
    limits = (min(most, usual), min(most, SLACK * longest), min(most, seconds + 1), pause)
    pieces = cut_at_pauses(activity, *(max(1, math.floor(one * FRAME_RATE)) for one in limits))
    if trims_silence(decoder, task) and pieces != [(0, len(activity.heard))]:
        # It never heard a margin, and its tokenizer cannot tell so short a one from speech.
        pieces = [_tightened(activity.heard, *piece) for piece in pieces]
    return [(first / FRAME_RATE, min(last / FRAME_RATE, seconds)) for first, last in pieces]


def cut_at_pauses(
    activity: Activity, usual: int, longest: int, most: int, pause: int
) -> list[tuple[int, int]]:
    """All in frames.

    Args:
        usual: Speech is joined across pauses up to this length.
        longest: Speech without a pause is cut beyond this.
        most: No piece is longer, with the silence around its speech.
        pause: Speech is not joined across one so long.
    """
    frames, heard = len(activity.heard), stretches(activity.heard, WHOLE_SILENCE)
    if len(heard) == 1 and frames <= most:
        [(first, last)] = heard
        if last - first <= longest and max(first, frames - last) < WHOLE_SILENCE:
            return [(0, frames)]
    spans = [
        (first + start, first + end)
        for first, last in activity.speech(SHORTEST_PAUSE).tolist()
        for start, end in pairwise(
            [0, *quiet_cuts(activity.level[first:last], longest), last - first]
        )
    ]
    runs = [
        (spans[run[0]][0], spans[run[-1]][1])
        for run in joined_spans(spans, usual, pause)
        if max(spans[one][1] - spans[one][0] for one in run) >= min(SHORTEST_SOUND, longest // 2)
    ]
    return _with_margins(runs, activity.level, most) if runs else []


def _margin(level: np.ndarray, first: int, last: int) -> int:
    noise = np.percentile(level[max(0, first - NOISY_MARGIN) : last + NOISY_MARGIN], 10)
    is_noisy = np.percentile(level[first:last], 90) - noise < NOISY
    return max(MARGIN, min(NOISY_MARGIN, last - first) * is_noisy)


def _with_margins(
    runs: list[tuple[int, int]], level: np.ndarray, most: int
) -> list[tuple[int, int]]:
    (firsts, lasts), frames = np.array(runs).T, len(level)
    margins = np.minimum([_margin(level, *run) for run in runs], (most - (lasts - firsts)) // 2)
    middles = (lasts[:-1] + firsts[1:]) // 2
    firsts = np.maximum(firsts - margins, np.append(0, middles))
    lasts = np.minimum(lasts + margins, np.append(middles, frames))
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


def _tightened(heard: np.ndarray, first: int, last: int) -> tuple[int, int]:
    own = first + np.flatnonzero(heard[first:last])
    return (int(own[0]), int(own[-1]) + 1) if len(own) else (first, last)
