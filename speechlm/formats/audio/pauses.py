"""Cutting the silence from a clip, so that it is the same however tightly it was recorded."""

import numpy as np

FRAME_SECONDS = 0.02
SILENT_DB = 45
"""This far below the loudest frame is silence, whatever it sounds like."""
NOISE_DB = 8
"""Steady sound at either end is noise if it is this far below the loudest frame."""
STEADY_FRAMES = 15
"""Longer than a sound of speech stays at one level."""
LONGEST_PAUSE_FRAMES = 25


def without_pauses(samples: np.ndarray, rate: int) -> np.ndarray:
    """Without silence or steady noise at its ends, and with no pause inside over half a second."""
    return samples[unpaused(samples, rate)]


def unpaused(samples: np.ndarray, rate: int) -> np.ndarray:
    """For each sample, whether `without_pauses` keeps it."""
    heard, kept = np.flatnonzero(samples), np.zeros(len(samples), bool)
    inner = slice(heard[0], heard[-1] + 1) if len(heard) else slice(None)
    kept[inner] = _unpaused(samples[inner], round(FRAME_SECONDS * rate))
    return kept


def _unpaused(samples: np.ndarray, size: int) -> np.ndarray:
    if (count := len(samples) // size) < 2:
        return np.ones(len(samples), bool)
    power = samples[: count * size].reshape(count, size).var(axis=1, dtype=np.float64)
    levels = 10 * np.log10((power + 1e-20) / (power.max() + 1e-20))
    (first, noise), (trailing, other) = _lead_in(levels), _lead_in(levels[::-1])
    kept = np.zeros(count, bool)
    kept[first : count - trailing] = True
    sounds = np.flatnonzero(kept & (levels > max(noise, other)))
    half = LONGEST_PAUSE_FRAMES // 2
    for gap in np.flatnonzero(np.diff(sounds) > LONGEST_PAUSE_FRAMES):
        kept[sounds[gap] + 1 + half : sounds[gap + 1] - half] = False
    return np.append(kept.repeat(size), [kept[-1]] * (len(samples) % size)).astype(bool)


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
