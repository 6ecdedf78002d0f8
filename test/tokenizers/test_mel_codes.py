import itertools

import numpy as np
import pytest
from safetensors.numpy import load_file
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from speechlm.errors import UserError
from speechlm.tokenizers.types.dmel import DMelConfig
from speechlm.tokenizers.types.residual_mel import ResidualMelConfig

RATE, HOP, CHANNELS = 8000, 160, 24
MEL = {"sample_rate": RATE, "channels": CHANNELS}
CONFIGS = {
    "dmel": DMelConfig(type="dmel", **MEL),
    "dmel-stacked": DMelConfig(type="dmel", **MEL, stack=3),
    "residual": ResidualMelConfig(type="residual_mel", **MEL, codebook_size=32),
    "residual-stacked": ResidualMelConfig(
        type="residual_mel", **MEL, codebook_size=32, streams=8, stack=2
    ),
}
each_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def log_mel(sound):
    """(frames, channels) by transformers' front end, with its frames put where ours are."""
    filters = mel_filter_bank(HOP + 1, CHANNELS, 0, RATE / 2, RATE, mel_scale="htk")
    window = window_function(2 * HOP, "hann")
    return spectrogram(
        np.pad(sound, HOP // 2),
        window / window.sum(),
        frame_length=2 * HOP,
        hop_length=HOP,
        center=False,
        mel_filters=filters / filters.sum(axis=0),
        log_mel="log",
    ).T


def resynthesis_error(tokenizer, sound):
    rebuilt = tokenizer.decode(tokenizer.encode(sound))[: len(sound)]
    return np.abs(log_mel(rebuilt) - log_mel(sound)).mean()


@pytest.mark.parametrize("hertz", [200, 1000, 3200])
def test_a_tone_is_loudest_in_the_channel_that_the_mel_scale_gives(build, clips, hertz):
    tone = 0.02 * np.sin(2 * np.pi * hertz * np.arange(RATE // 2) / RATE)
    tokens = build(DMelConfig(type="dmel", **MEL, levels=256), clips).encode(
        tone.astype(np.float32)
    )
    share_of_scale = np.log10(1 + hertz / 700) / np.log10(1 + RATE / 2 / 700)
    assert set(tokens[1:-1].argmax(axis=1)) == {round(share_of_scale * (CHANNELS + 1)) - 1}


def test_dmel_levels_are_the_rounded_log_mel(build, clips, voice, tmp_path):
    tokens = build(DMelConfig(type="dmel", **MEL), clips, into=tmp_path / "kept").encode(
        voice(RATE)
    )
    low, high = load_file(tmp_path / "kept/tables.safetensors")["range"]
    exact = 15 * (log_mel(voice(RATE)).clip(low, high) - low) / (high - low)
    # Half a level of rounding, and a little for the two windows' end points.
    assert np.abs(tokens - exact).max() < 0.75
    assert len(np.unique(tokens)) > 12


def test_silence_and_overload_take_the_end_levels(build, clips):
    tokenizer = build(DMelConfig(type="dmel", **MEL), clips)
    roar = np.random.default_rng(0).normal(0, 100, RATE).astype(np.float32)
    assert set(tokenizer.encode(0 * roar).flat) == {0}
    assert set(tokenizer.encode(roar).flat) == {15}


def test_stacking_puts_neighbouring_frames_side_by_side(build, clips, voice):
    single = build(DMelConfig(type="dmel", **MEL), clips).encode(voice(RATE))
    double = build(DMelConfig(type="dmel", **MEL, stack=2), clips).encode(voice(RATE))
    assert double.tolist() == np.hstack([single[0::2], single[1::2]]).tolist()


def test_each_residual_stream_lowers_the_error_on_unseen_audio(build, clips, voice, tmp_path):
    tokens = build(CONFIGS["residual"], clips, into=tmp_path / "kept").encode(voice(RATE))
    left = log_mel(voice(RATE))
    errors = [left.var(axis=0).mean()]
    for stream, codebook in enumerate(load_file(tmp_path / "kept/tables.safetensors")["codebooks"]):
        left = left - codebook[tokens[:, stream]]
        errors.append((left**2).mean())
    assert len(errors) == 5
    assert all(after < before for before, after in itertools.pairwise(errors))


@each_config
def test_resynthesis_is_close_in_log_mel(build, clips, voice, config):
    error = resynthesis_error(build(config, clips), voice(RATE))
    another_sound = np.abs(log_mel(voice(RATE, seed=99)) - log_mel(voice(RATE))).mean()
    assert error < 0.4 < another_sound / 2


@each_config
def test_any_length_is_rounded_up_to_whole_positions(build, clips, voice, config):
    tokenizer, step = build(config, clips), HOP * config.stack
    for length, positions in [(0, 1), (1, 1), (step, 1), (step + 1, 2), (9 * step - 1, 9)]:
        tokens = tokenizer.encode(voice(RATE)[:length])
        assert tokens.shape == (positions, tokenizer.space.streams)
        assert 0 <= tokens.min() <= tokens.max() < tokenizer.space.codebook_size
        sound = tokenizer.decode(tokens)
        assert (sound.shape, sound.dtype) == ((positions * step,), np.float32)
        assert np.abs(sound).max() <= 1
    assert tokenizer.decode(tokens[:0]).shape == (0,)


@each_config
def test_training_twice_gives_the_same_tokens_and_sound(build, clips, voice, config):
    first, second = build(config, clips), build(config, clips)
    tokens = first.encode(voice(RATE))
    assert tokens.tolist() == second.encode(voice(RATE)).tolist()
    assert first.decode(tokens).tolist() == second.decode(tokens).tolist()


def test_more_centres_than_frames_are_refused(build, clips):
    with pytest.raises(UserError, match=r"tokenizers\.mine\.codebook_size is 601, .* 600 frames"):
        build(ResidualMelConfig(type="residual_mel", **MEL, codebook_size=601), clips)
