"""Voice activity: where a recording may hold speech, and where its pauses are.

Speech is told by its rise and fall in Whisper's log-mel frames, not by its level, so that quiet
speech is kept. A frame is 20 ms, and one unit of its values is 40 dB.
"""

from functools import cache
from itertools import starmap
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage

from speechlm.formats.audio import to_mono_at
from speechlm.formats.audio.spooled import Samples

FRAME_RATE = 50
BANDS, SMOOTHING_FRAMES = 8, 5
# Speech, however quiet, rises and falls by more than this in some band. Hiss and hum do not.
RISE, RISE_FRAMES = 6 / 40, 75
# A channel above this, about white noise at -30 dBFS, is never taken for silence.
LOUD = 0.58
# The last bit of 16-bit audio. Below it, a codec's rounding rises and falls too.
FLOOR = -1.1
# Breath and echo are this far below the loudest sound that they are joined to.
FAINT, NEAR_FRAMES = 30 / 40, 75
# A rustle is this far below speech that is a few seconds away.
RUSTLE, FAR_FRAMES = 42 / 40, 300
# A shorter gap may lie inside a word, before a stop.
PAUSE_FRAMES = 6
# With no pause to cut at, the quietest stretch of this many frames is taken.
QUIET_FRAMES = 15

_RATE, _WINDOW, _HOP, _CHANNELS = 16_000, 400, 160, 80
_BLOCK_SECONDS, _CONTEXT_SECONDS = 60, 2


class Activity(NamedTuple):
    """For each frame of a recording."""

    heard: np.ndarray
    """Whether it may be speech."""
    level: np.ndarray

    def part(self, start: float, end: float) -> "Activity":
        frames = slice(round(start * FRAME_RATE), round(end * FRAME_RATE))
        return Activity(self.heard[frames], self.level[frames])

    def speech(self, least_pause: int = PAUSE_FRAMES) -> np.ndarray:
        """(stretches, 2): the frames between the pauses."""
        lasting = ndimage.minimum_filter1d(self.level, SMOOTHING_FRAMES)  # A bang hides nothing.
        least = ndimage.maximum_filter1d(lasting, FAR_FRAMES) - RUSTLE
        for own in starmap(slice, stretches(self.heard)):
            peaks = ndimage.maximum_filter1d(self.level[own], NEAR_FRAMES)
            least[own] = np.maximum(least[own], peaks - FAINT)
        return stretches(self.heard & (self.level > least), least_pause)


def voice_activity(samples: Samples, rate: int) -> Activity:
    """It reads a minute at a time."""
    heard, levels = [], []
    for second in range(0, -(-len(samples) // rate), _BLOCK_SECONDS):
        before = min(second, _CONTEXT_SECONDS)
        last = (second + _BLOCK_SECONDS + _CONTEXT_SECONDS) * rate
        mel = _log_mel(to_mono_at(samples[(second - before) * rate : last], rate, _RATE))
        own = slice(before * FRAME_RATE, (before + _BLOCK_SECONDS) * FRAME_RATE)
        heard.append(sounding(mel)[own])
        levels.append(_above_hum(mel)[own].max(axis=1))
    return Activity(np.concatenate(heard), np.concatenate(levels))


def sounding(mel: np.ndarray) -> np.ndarray:
    """For each of (frames, channels), whether it may be speech."""
    mel = _steadied(mel)
    return _rising(mel) | (_smooth(_above_hum(mel).max(axis=1, keepdims=True))[:, 0] > LOUD)


def rises_and_falls(samples: np.ndarray, rate: int, goes_on: tuple[bool, bool]) -> np.ndarray:
    """For each frame, whether it does so as speech does, however loud or faint it all is.

    At an end where it `goes_on`, hiss is taken to last beyond it, and so is no rise.
    """
    mel = _steadied(_log_mel(to_mono_at(samples / np.abs(samples).max(), rate, _RATE)))
    return _rising(mel, *(RISE_FRAMES // 2 * end for end in goes_on))


def _steadied(mel: np.ndarray) -> np.ndarray:
    mel = np.maximum(mel, FLOOR)
    if len(mel) > 3:  # These overlap the clip's ends, where any sound rises and falls.
        mel[0], mel[-2:] = mel[1], mel[-3]
    return mel


def _rising(mel: np.ndarray, before: int = 0, after: int = 0) -> np.ndarray:
    bands = np.stack([band.mean(axis=1) for band in np.array_split(mel, BANDS, axis=1)], 1)
    # Above what lasts, so that a step from zeros to hiss is no rise.
    padded = np.pad(_smooth(bands), ((before, after), (0, 0)), "edge")
    rises = ndimage.white_tophat(padded, (RISE_FRAMES, 1))[before : before + len(mel)]
    return rises.max(axis=1) > RISE


def stretches(marked: np.ndarray, least_gap: int = 1) -> np.ndarray:
    """(stretches, 2): the first marked frame of each, and the one after its last."""
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False))
    is_kept = np.ones(len(edges), bool)
    is_kept[1:-1] = (edges[2::2] - edges[1:-1:2] >= least_gap).repeat(2)
    return edges[is_kept].reshape(-1, 2)


def quiet_cuts(level: np.ndarray, most_frames: int) -> list[int]:
    """Where to cut it into parts that are short enough: in the last half of each."""
    loudness, cuts = ndimage.uniform_filter1d(level, QUIET_FRAMES), [0]
    while (left := len(level) - cuts[-1]) > most_frames:
        # Whisper makes words up for a scrap of audio, so the last part is no scrap.
        first = cuts[-1] + -(-most_frames // 2)
        last = cuts[-1] + min(most_frames, left - most_frames // 6)
        cuts.append(first + int(loudness[first : max(last, first + 1)].argmin()))
    return cuts[1:]


def _above_hum(mel: np.ndarray) -> np.ndarray:
    return mel[:, mel.shape[1] // 16 :]


def _smooth(values: np.ndarray) -> np.ndarray:
    without_clicks = ndimage.median_filter(values, (SMOOTHING_FRAMES, 1))
    return ndimage.uniform_filter1d(without_clicks, SMOOTHING_FRAMES, axis=0)


def _log_mel(samples: np.ndarray) -> np.ndarray:
    frames = max(1, -(-len(samples) // (2 * _HOP)))
    padded = np.pad(samples, (_WINDOW // 2, _WINDOW + 2 * _HOP))
    windows = sliding_window_view(padded, _WINDOW)[::_HOP][: 2 * frames]
    power = np.abs(fft.rfft(windows * np.hanning(_WINDOW + 1)[:-1].astype(np.float32))) ** 2
    mel = np.log10(np.maximum(power @ _filters(), 1e-10)) / 4 + 1
    return mel.reshape(frames, 2, -1).mean(axis=1)


@cache
def _filters() -> np.ndarray:
    """Slaney's, as Whisper has them: triangles of one area, evenly spaced up to 1 kHz."""
    mels = np.linspace(0, 15 + 27 * np.log(_RATE / 2000) / np.log(6.4), _CHANNELS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    bins, corners = fft.rfftfreq(_WINDOW, 1 / _RATE), sliding_window_view(edges, 3)
    return np.stack([np.interp(bins, x, [0, 2 / np.ptp(x), 0]) for x in corners], 1, dtype="f4")
