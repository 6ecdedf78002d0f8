"""The vocoder, on synthetic vowels whose pitch is known."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.signal import periodogram

from speechlm.errors import UserError
from speechlm.tokenizers.folder import load_tokenizer, train_tokenizer
from speechlm.tokenizers.preprocessing import AudioPreprocessing
from speechlm.tokenizers.types.dmel import DMelConfig
from speechlm.tokenizers.types.residual_mel import ResidualMelConfig
from speechlm.tokenizers.vocoder import pitch

RATE = 8000
# Too few channels to hold the harmonics. The formant tells the pitch instead.
MEL = {"sample_rate": RATE, "channels": 12}
VOICES = {110: 600, 190: 1800}


def vowel(hertz, formant, seconds=0.6, seed=0):
    time = np.arange(round(seconds * RATE)) / RATE
    random = np.random.default_rng(seed)
    sound = sum(
        np.sin(2 * np.pi * n * hertz * time + random.uniform(0, 7))
        * (0.1 + 1 / (1 + ((n * hertz - formant) / 400) ** 2))
        for n in range(1, int(3800 / hertz))
    )
    return (0.03 * sound + random.normal(0, 1e-3, len(time))).astype(np.float32)


def vowels(rate):
    return (vowel(*voice, seed=seed) for seed in range(3) for voice in VOICES.items())


def harmonic_share(sound, hertz):
    """Of the power up to the fifth harmonic, what lies within a quarter of the pitch of one."""
    frequencies, power = periodogram(sound, RATE, "hann")
    numbers = frequencies[frequencies < 5.5 * hertz] / hertz
    return np.average(np.abs(numbers - numbers.round()) < 0.125, weights=power[: len(numbers)])


def octave_levels(sound):
    frequencies, power = periodogram(sound, RATE, "hann")
    return 10 * np.log10(np.histogram(frequencies, [50, 500, 1000, 2000, 4000], weights=power)[0])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    config = ResidualMelConfig(type="residual_mel", **MEL, codebook_size=8, vocoder_steps=60)
    train_tokenizer("mine", config, vowels, folder := tmp_path_factory.mktemp("vocoder"))
    return folder


@pytest.mark.parametrize("hertz", [65, 110, 190, 300, 440])
@pytest.mark.parametrize("formant", [400, 1200])
def test_the_pitch_is_found_and_noise_has_none(hertz, formant):
    noise = np.random.default_rng(0).normal(0, 0.03, RATE // 2).astype(np.float32)
    path, voicing = pitch.track(np.concatenate([vowel(hertz, formant, 0.5), noise]), RATE, 80)
    assert pitch.CANDIDATES[path[3:47]] == pytest.approx(hertz, rel=0.02)
    assert voicing[3:47].mean() > 2 * voicing[53:].mean()


def test_it_restores_harmonics_that_griffin_lim_cannot(trained, build):
    plain = build(ResidualMelConfig(type="residual_mel", **MEL, codebook_size=8), vowels)
    tokenizer = load_tokenizer(trained)
    for hertz, formant in VOICES.items():
        tokens = tokenizer.encode(real := vowel(hertz, formant, seed=9))
        assert tokens.tolist() == plain.encode(real).tolist()
        sound, rough = tokenizer.decode(tokens), plain.decode(tokens)
        assert harmonic_share(sound, hertz) > 0.8 and harmonic_share(rough, hertz) < 0.6
        assert octave_levels(sound) == pytest.approx(octave_levels(real), abs=3)


def test_a_model_that_starts_from_another_may_drop_its_vocoder(trained, tmp_path):
    config = ResidualMelConfig(type="residual_mel", **MEL, codebook_size=8)
    plain, sound = train_tokenizer("mine", config, vowels, tmp_path, trained), vowel(150, 900)
    assert plain.encode(sound).tolist() == load_tokenizer(trained).encode(sound).tolist()
    assert not plain.decodes_start


@pytest.mark.parametrize("is_preprocessed", [False, True])
def test_the_start_of_the_sound_comes_soon_and_is_never_changed(trained, is_preprocessed):
    tokenizer = load_tokenizer(trained)
    if is_preprocessed:
        tokenizer = AudioPreprocessing(tokenizer, lambda samples: samples)
    assert tokenizer.decodes_start
    clips = [vowel(*voice, 0.4, seed=3) for voice in [*VOICES.items()] * 2]
    tokens = tokenizer.encode(np.concatenate([*clips[:2], np.zeros(800, np.float32), *clips[2:]]))
    whole = tokenizer.decode(tokens)
    for frames in range(0, len(tokens), 3):
        start = tokenizer.decode_start(tokens[:frames])
        assert start == pytest.approx(whole[: len(start)], abs=1e-5)
        assert len(start) / RATE > frames / 50 - 0.7


@pytest.mark.parametrize("more", [{"stack": 3}, {"frame_rate": 25}, {"frame_rate": 200}])
def test_any_length_gives_whole_positions_and_the_same_sound_each_time(build, more):
    config, state = DMelConfig(type="dmel", **MEL, **more, vocoder_steps=2), torch.get_rng_state()
    first, second = (
        build(config, lambda _: [np.zeros(9, np.float32), vowel(99, 500, 0.1)]) for _ in "12"
    )
    step = config.stack * RATE // config.frame_rate
    tokens = first.encode(vowel(150, 900))
    for positions in (0, 1, 7):
        sound = first.decode(tokens[:positions])
        assert (sound.shape, sound.dtype) == ((positions * step,), np.float32)
        assert np.abs(sound).max(initial=0) <= 1
        assert sound.tolist() == second.decode(tokens[:positions]).tolist()
    assert torch.equal(state, torch.get_rng_state())


def test_encoding_does_without_torch(trained):
    program = (
        "import sys, pathlib, numpy; from speechlm.tokenizers.folder import load_tokenizer; "
        "load_tokenizer(pathlib.Path(sys.argv[1])).encode(numpy.ones(99, 'f')); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, trained], check=True, timeout=60)


def test_a_lost_vocoder_is_not_replaced_by_griffin_lim(build, tmp_path):
    build(DMelConfig(type="dmel", **MEL, vocoder_steps=1), vowels, into=tmp_path / "kept")
    (tmp_path / "kept/vocoder.safetensors").unlink()
    with pytest.raises(UserError, match="is damaged"):
        load_tokenizer(tmp_path / "kept")
