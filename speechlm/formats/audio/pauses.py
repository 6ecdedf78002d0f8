"""Cutting the silence from a clip, so that it is the same however tightly it was recorded."""

import numpy as np
from scipy import ndimage

from speechlm.formats.audio.activity import FRAME_RATE, PAUSE_FRAMES, rises_and_falls, stretches

SILENT_DB = 45
"""This far below the loudest frame is silence, unless it sounds like speech."""
NOISE_DB = 8
"""Steady sound at either end is noise if it is this far below the loudest frame."""
STEADY_FRAMES = 15
"""Longer than a sound of speech stays at one level."""
LONGEST_PAUSE_FRAMES = 25
RUSTLE_DB, RUSTLE_FRAMES = 30, 150
"""This far below a lasting sound that is near, even what rises and falls is no speech."""
SHORTEST_SOUND_FRAMES = MARGIN_FRAMES = 3


def without_pauses(samples: np.ndarray, rate: int) -> np.ndarray:
    """Without silence or steady noise at its ends, and with no pause inside over half a second."""
    return samples[unpaused(samples, rate)]


def unpaused(samples: np.ndarray, rate: int) -> np.ndarray:
    """For each sample, whether `without_pauses` keeps it."""
    heard, kept = samples != 0, np.zeros(len(samples), bool)
    inner = slice(heard.argmax(), len(heard) - heard[::-1].argmax()) if heard.any() else slice(None)
    kept[inner] = _unpaused(samples[inner], round(rate / FRAME_RATE))
    return kept


def _unpaused(samples: np.ndarray, size: int) -> np.ndarray:
    if (count := len(samples) // size) < 2:
        return np.ones(len(samples), bool)
    frames = samples[: count * size].reshape(count, size)
    power = frames.var(axis=1).astype(np.float64)
    levels = 10 * np.log10((power + 1e-20) / (power.max() + 1e-20))
    (first, noise), (trailing, other) = _lead_in(levels), _lead_in(levels[::-1])
    kept = np.zeros(count, bool)
    kept[first : count - trailing] = True
    sounds = np.flatnonzero(kept & (levels > max(noise, other)))
    half = LONGEST_PAUSE_FRAMES // 2
    for gap in np.flatnonzero(np.diff(sounds) > LONGEST_PAUSE_FRAMES):
        kept[sounds[gap] + 1 + half : sounds[gap + 1] - half] = False
    for start, end in _faint_speech(frames, levels, ~kept):
        kept[max(0, start - MARGIN_FRAMES) : end + MARGIN_FRAMES] = True
    return np.append(kept.repeat(size), np.full(len(samples) % size, kept[-1]))


def _faint_speech(frames: np.ndarray, levels: np.ndarray, is_quiet: np.ndarray) -> list[np.ndarray]:
    """Beside a bang or a nearer voice, or under hum, words too are quiet and keep one level."""
    lasting = ndimage.minimum_filter1d(levels, STEADY_FRAMES)
    audible = levels > ndimage.maximum_filter1d(lasting, RUSTLE_FRAMES) - RUSTLE_DB
    found: list[np.ndarray] = []
    for start, end in stretches(is_quiet):
        if audible[start:end].sum() >= SHORTEST_SOUND_FRAMES and (own := frames[start:end]).any():
            at_ends = start == 0, end == len(frames)
            heard = rises_and_falls(own.ravel(), own.shape[1] * FRAME_RATE, at_ends)[: end - start]
            found.extend(start + stretches(heard & audible[start:end], PAUSE_FRAMES))
    return [one for one in found if one[1] - one[0] >= SHORTEST_SOUND_FRAMES]


def _lead_in(levels: np.ndarray) -> tuple[int, float]:
    """The frames before the first sound, and the level of the loudest that counted as quiet."""
    done, quiet = 0, float(-SILENT_DB)
    while True:
        done += int(np.argmax(levels[done:] > -SILENT_DB))
        # The first may straddle a change, such as a microphone's coming on.
        window = levels[done + 1 : done + 1 + STEADY_FRAMES]
        if len(window) < STEADY_FRAMES:
            return done, quiet
        level, spread = float(np.median(window)), float(np.ptp(window))
        # A room's rumble wavers more than hiss does, but then it is fainter too.
        if spread > (10 if level < -25 else 5) or max(window.max(), levels[done]) > -NOISE_DB:
            return done, quiet
        tolerance = min(max(2.0, spread), -level - NOISE_DB / 2)
        done += 1 + max(1, int(np.argmax(np.abs(levels[done + 1 :] - level) > tolerance)))
        quiet = max(quiet, level + tolerance)
