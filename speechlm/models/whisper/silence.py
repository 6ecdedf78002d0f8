"""Silence and hiss, for which Whisper would make words up, in a clip that is already tokens."""

import numpy as np

from speechlm.formats.audio.activity import sounding, stretches

# Shorter pauses are the speaker's own, and stay as they are.
LONG_FRAMES, MARGIN_FRAMES = 200, 25


def heard_frames(mel: np.ndarray) -> np.ndarray:
    """For each of (frames, 2 x channels), whether it may be speech."""
    return sounding(mel.reshape(len(mel), 2, -1).mean(axis=1))


def without_silence(mel: np.ndarray) -> np.ndarray:
    """With long silences shortened; no frames if there is nothing else."""
    if not (heard := heard_frames(mel)).any():
        return mel[:0]
    kept = np.ones(len(mel), bool)
    for first, last in stretches(~heard):
        if last - first > LONG_FRAMES:
            kept[first + MARGIN_FRAMES : last - MARGIN_FRAMES] = False
    return mel if kept.all() else mel[kept]
