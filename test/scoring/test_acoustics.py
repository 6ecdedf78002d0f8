import functools

import numpy as np
import pystoi
import pytest
from scipy import signal

from speechlm.config import ScoreConfig
from speechlm.scoring.metrics.mcd import MelCepstralDistortion, warped_mean
from speechlm.scoring.metrics.stoi import STOI_SAMPLE_RATE, stoi_by_stretch


def distortion(reference, generated, rate=8000):
    return MelCepstralDistortion(ScoreConfig()).statistics(reference, generated, rate)[0]


@pytest.mark.parametrize("shape", [(1, 1), (1, 6), (6, 1), (9, 14)])
def test_warped_mean_equals_the_plain_recursion(shape):
    costs = np.random.default_rng(0).random(shape)

    @functools.cache
    def best(row, column):
        if row < 0 or column < 0:
            return 0 if row == column else np.inf
        cost = costs[row, column]
        return cost + min(
            best(row - 1, column), best(row, column - 1), best(row - 1, column - 1) + cost
        )

    assert warped_mean(costs) == pytest.approx(best(shape[0] - 1, shape[1] - 1) / sum(shape))


def test_mcd_of_a_filter_is_the_spread_of_its_gain_in_db():
    # One click a frame: every frame is the same, so warping has nothing to gain.
    clicks = np.tile(signal.unit_impulse(160, 80), 100)
    hertz = 700 * np.expm1(np.linspace(0, np.log1p(8000 / 700), 42)[1:-1])
    _, response = signal.freqz([1, -0.6], worN=hertz, fs=16_000)
    measured = distortion(clicks, signal.lfilter([1, -0.6], 1, clicks), 16_000)
    assert measured == pytest.approx(np.std(20 * np.log10(np.abs(response))), rel=0.02)


def test_mcd_ignores_loudness_and_mostly_timing(voice):
    clip = voice(1, 0)
    paused = np.concatenate([clip[:4000], clip[3600:]])
    assert distortion(clip, 0.5 * clip) == pytest.approx(0, abs=0.01)
    assert distortion(clip, paused) < 0.1 * distortion(clip, voice(1, 1))


def noisy_pairs(voice, lengths):
    random = np.random.default_rng(0)
    clips = [voice(seconds, seed, STOI_SAMPLE_RATE) for seed, seconds in enumerate(lengths)]
    return [(clip, clip + 0.1 * random.standard_normal(len(clip))) for clip in clips]


def test_stoi_of_long_utterances_is_pystois(voice):
    pairs = noisy_pairs(voice, [1.2, 2])
    expected = [(1, [pytest.approx(pystoi.stoi(*pair, STOI_SAMPLE_RATE))]) for pair in pairs]
    assert list(stoi_by_stretch(pairs)) == expected


def test_stoi_joins_short_utterances_and_loses_none(voice):
    pairs = noisy_pairs(voice, [0.35] * 7)
    joined = [np.hstack(pairs[:3]), np.hstack(pairs[3:])]
    first, second = (pytest.approx(pystoi.stoi(*pair, STOI_SAMPLE_RATE)) for pair in joined)
    assert list(stoi_by_stretch(pairs)) == [(3, [first]), (4, [second])]


def test_stoi_joins_a_long_clip_that_is_mostly_silence(voice):
    clips = [np.pad(voice(0.25, seed, STOI_SAMPLE_RATE), 10_000) for seed in range(2)]
    assert list(stoi_by_stretch((clip, clip) for clip in clips)) == [(2, [pytest.approx(1)])]


def test_an_output_of_another_length_does_not_shift_its_neighbours(voice):
    clips = [voice(0.4, seed, STOI_SAMPLE_RATE) for seed in range(3)]
    longer = [(clip, np.concatenate([clip, clip])) for clip in clips]
    assert list(stoi_by_stretch(longer)) == [(3, [pytest.approx(1)])]


@pytest.mark.parametrize("seconds", [0.01, 0.3])
def test_too_little_speech_gives_no_stoi(voice, seconds):
    assert list(stoi_by_stretch(noisy_pairs(voice, [seconds]))) == []
