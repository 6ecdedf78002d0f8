"""A clip is heard alike however tightly it was cut, and however loud it is."""

import numpy as np
import pytest
import soundfile
import toy

from speechlm.config import load_config
from speechlm.errors import UserError
from speechlm.formats.audio.loudness import at_normal_loudness
from speechlm.formats.audio.pauses import unpaused, without_pauses
from speechlm.tokenizers.folder import train_tokenizer

RATE = toy.RATE
WORDS = toy.say(["red", "blue", "green"], "ann").astype(np.float32)


def noise(seconds, level, seed=0, smoothing=1):
    white = np.random.default_rng(seed).normal(0, level, round(seconds * RATE))
    return np.convolve(white, np.ones(smoothing) / smoothing**0.5, "same").astype(np.float32)


@pytest.mark.parametrize(("level", "smoothing"), [(0, 1), (1e-4, 1), (0.02, 1), (0.01, 8)])
@pytest.mark.parametrize("seconds", [0.4, 0.73, 2])
def test_silence_hiss_and_rumble_at_the_ends_go_and_the_words_stay(seconds, level, smoothing):
    ends = (noise(seconds, level, seed, smoothing) for seed in (1, 2))
    kept = without_pauses(np.concatenate([next(ends), WORDS, next(ends)]), RATE)
    assert abs(len(kept) - len(WORDS)) <= 0.04 * RATE
    assert kept @ kept == pytest.approx(WORDS @ WORDS, rel=0.01)


def test_a_long_pause_inside_is_shortened_and_a_short_one_stays():
    def length(pause):
        return len(without_pauses(np.concatenate([WORDS, noise(pause, 1e-4), WORDS]), RATE)) / RATE

    assert length(0.3) == pytest.approx(0.72 + 0.3, abs=0.001)
    assert length(5) == pytest.approx(0.72 + 0.5, abs=0.04)


@pytest.mark.parametrize("samples", [np.zeros(9000, "f4"), noise(3, 0.01), WORDS[:7], WORDS])
def test_a_clip_of_one_level_stays_whole(samples):
    assert np.array_equal(without_pauses(samples, RATE), samples)


def test_real_digits_keep_their_energy_beside_hiss(corpora):
    for number, path in enumerate(sorted(corpora.glob("fsdd/recordings/*_5.wav"))):
        clip = soundfile.read(path, dtype="float32")[0]
        padded = np.concatenate([noise(0.5, 3e-4, number), clip, noise(1.5, 3e-4, number + 99)])
        kept = without_pauses(padded, RATE)
        assert kept @ kept > 0.98 * (clip @ clip) and len(kept) < len(clip) + 0.12 * RATE, path


def test_faint_words_stay_beside_a_bang():
    faint = np.concatenate([np.tile([*WORDS, *noise(0.1, 1e-3)], 3), noise(1, 1e-3)]) / 300
    kept = unpaused(np.concatenate([noise(0.5, 3e-6), faint, noise(0.04, 0.5)]), RATE)
    words = slice(RATE // 2, RATE // 2 + 3 * len(WORDS))
    assert kept[words].all() and not kept[: RATE // 4].any() and not kept[-RATE // 2]


@pytest.mark.parametrize("beside", ["bang", "nearer voice", "hum"])
def test_real_speech_is_not_taken_for_a_pause(corpora, beside):
    paths = sorted(corpora.glob("librispeech/LibriSpeech/test-clean/*/*/*.flac"))[::8]
    clips, kept = [soundfile.read(path, dtype="float32")[0] for path in paths], []
    for clip, other in zip(clips, clips[::-1], strict=True):
        clip = clip[: len(clip) // 320 * 320] / np.abs(clip).max()
        power = clip.reshape(-1, 320).var(axis=1)
        hum = np.sin(np.arange(len(clip)) * 2 * np.pi / 320) * clip.std()
        spoilt = {
            "bang": np.append(clip / 40, noise(0.1, 0.4)),
            "nearer voice": np.append(clip / 40, other / np.abs(other).max()),
            "hum": clip + hum,
        }[beside]
        kept.extend(unpaused(spoilt, 16000)[: len(clip) : 320][power > power.max() / 100])
    assert np.mean(kept) > 0.995


def test_a_bang_does_not_leave_the_words_faint():
    faint = np.tile(WORDS, 5) / 100
    assert at_normal_loudness(faint, RATE).std() == pytest.approx(0.05, rel=0.01)
    beside = at_normal_loudness(np.append(faint, noise(0.1, 0.3)), RATE)
    assert 0.035 < beside[: len(faint)].std() < 0.05
    assert not any(at_normal_loudness(np.zeros(size, "f4"), RATE).any() for size in (0, 999))


def tokenizers_of(tmp_path, *overrides):
    return load_config(toy.write_config(tmp_path / "config.yaml"), overrides).tokenizers


@pytest.mark.parametrize("kind", ["dmel", "log_mel", "residual_mel, streams: 1, codebook_size: 4"])
def test_by_default_a_listening_tokenizer_gives_the_same_tokens(tmp_path, kind):
    config = tokenizers_of(tmp_path, f"tokenizers.audio={{type: {kind}, sample_rate: 8000}}")
    (tmp_path / "audio").mkdir()
    tokenizer = train_tokenizer("audio", config["audio"], lambda _: [WORDS], tmp_path / "audio")
    changed = np.concatenate([np.zeros(4321, "f4"), WORDS / 8, np.zeros(9999, "f4")])
    np.testing.assert_allclose(tokenizer.encode(changed), tokenizer.encode(WORDS), atol=1e-4)


def test_speech_to_be_made_and_aligned_input_are_left_as_they_are(tmp_path):
    def trimming(*overrides):
        named = tokenizers_of(tmp_path, *overrides).items()
        return {name for name, keys in named if getattr(keys, "trim_silence", False)}

    assert trimming("data.mix=[asr, tts]") == {"audio"}
    assert trimming("data.mix=[asr, se]") == trimming("tokenizers.audio.trim_silence=no") == set()
    with pytest.raises(UserError, match="out of step"):
        trimming("data.mix=[se]", "tokenizers.audio.trim_silence=true")
