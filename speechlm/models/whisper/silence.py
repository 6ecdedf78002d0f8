"""Finding silence and hiss in Whisper's log-mel frames, for which it would make words up."""

import numpy as np
from scipy import ndimage

# A frame is 20 ms, and one unit of its values is 40 dB.
BANDS, SMOOTHING_FRAMES = 8, 5
# Speech, however quiet, rises and falls by more than this in some band. Hiss and hum do not.
RISE, RISE_FRAMES = 6 / 40, 75
# A channel above this, about white noise at -30 dBFS, is never taken for silence.
LOUD = 0.58
# The last bit of 16-bit audio. Below it, a codec's rounding rises and falls too.
FLOOR = -1.1
# Shorter pauses are the speaker's own, and stay as they are.
LONG_FRAMES, MARGIN_FRAMES = 200, 25


def sounding(mel: np.ndarray) -> np.ndarray:
    """For each of (frames, 2 x channels), whether it may be speech."""
    channels = (mel[:, : mel.shape[1] // 2] + mel[:, mel.shape[1] // 2 :]) / 2
    np.maximum(channels, FLOOR, out=channels)
    if len(channels) > 3:  # These overlap the clip's ends, where any sound rises and falls.
        channels[0], channels[-2:] = channels[1], channels[-3]
    bands = np.stack([band.mean(axis=1) for band in np.array_split(channels, BANDS, axis=1)], 1)
    # Above what lasts, so that a step from zeros to hiss is no rise.
    rises = ndimage.white_tophat(_smooth(bands), (RISE_FRAMES, 1)).max(axis=1)
    above_hum = channels[:, channels.shape[1] // 16 :].max(axis=1, keepdims=True)
    return (rises > RISE) | (_smooth(above_hum)[:, 0] > LOUD)


def _smooth(values: np.ndarray) -> np.ndarray:
    without_clicks = ndimage.median_filter(values, (SMOOTHING_FRAMES, 1))
    return ndimage.uniform_filter1d(without_clicks, SMOOTHING_FRAMES, axis=0)


def without_silence(mel: np.ndarray) -> np.ndarray:
    """With long silences shortened; no frames if there is nothing else."""
    heard = sounding(mel)
    if not heard.any():
        return mel[:0]
    edges = np.flatnonzero(np.diff(heard, prepend=True, append=True)).reshape(-1, 2)
    kept = np.ones(len(mel), bool)
    for first, last in edges[edges[:, 1] - edges[:, 0] > LONG_FRAMES]:
        kept[first + MARGIN_FRAMES : last - MARGIN_FRAMES] = False
    return mel if kept.all() else mel[kept]
