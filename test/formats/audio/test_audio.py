import io
import pickle
import shlex
import tracemalloc

import kaldiio
import numpy as np
import pytest
import soundfile
import soxr
from sample_data import save_wav, tone

from speechlm.formats.audio import (
    AudioError,
    AudioSource,
    commands,
    cutting,
    decoding,
    from_array,
    load_audio_file,
    to_mono_at,
    write_wav,
)
from speechlm.formats.audio.loading import inspect_audio, load_audio, load_many
from speechlm.formats.audio.locations import Track, format_mixture

FORMATS = {
    "wav": ("WAV", "PCM_24"),
    "flac": ("FLAC", "PCM_16"),
    "sph": ("NIST", "PCM_16"),
    "aiff": ("AIFF", "PCM_16"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "ogg": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
}


@pytest.fixture(autouse=True)
def consent(monkeypatch):
    monkeypatch.setenv(commands.CONSENT_VARIABLE, "1")


def encode(folder, kind, samples, rate):
    path = folder / f"a.{kind}"
    soundfile.write(path, samples, rate, format=FORMATS[kind][0], subtype=FORMATS[kind][1])
    return path


def pitch(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


def cat(path):
    return f"cat {shlex.quote(str(path))} |"


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_gives_the_right_segment(tmp_path, kind):
    path = encode(tmp_path, kind, np.concatenate([tone(1, 300, 48000), tone(1, 700, 48000)]), 48000)
    samples = load_audio(AudioSource(str(path), 1.25, 1.75), 16000)
    assert (samples.dtype, len(samples), pitch(samples, 16000)) == (np.float32, 8000, 700)
    assert len(load_audio_file(path, 16000)) == 32000


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_cut_off_halfway_is_noticed_in_each_format(tmp_path, kind):
    path = encode(tmp_path, kind, np.random.default_rng(0).uniform(-0.5, 0.5, 64000), 16000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(AudioError, match="cut off"):
        inspect_audio(str(path))


def test_mp3_decoded_in_blocks_equals_one_read(tmp_path, monkeypatch):
    path = encode(tmp_path, "mp3", tone(2, 440, 16000), 16000)
    monkeypatch.setattr(decoding, "_BLOCK_VALUES", 3000)
    np.testing.assert_allclose(load_audio_file(path, 16000), soundfile.read(path)[0], atol=1e-6)


@pytest.mark.parametrize("placeholder", [0xFFFFFFFF, 0x7FFFF000, 0])
def test_a_pipe_with_a_placeholder_length_is_read_to_its_end(tmp_path, placeholder):
    plain = save_wav(tmp_path / "a.wav", tone(0.7))
    content = bytearray(plain.read_bytes())
    content[4:8] = content[40:44] = placeholder.to_bytes(4, "little")
    (tmp_path / "stream").write_bytes(content)
    assert inspect_audio(cat(tmp_path / "stream")) == inspect_audio(str(plain))
    samples = load_audio(AudioSource(cat(tmp_path / "stream")), 8000)
    np.testing.assert_array_equal(samples, soundfile.read(plain, dtype="float32")[0])


def test_streamed_flac_without_a_length(tmp_path):
    path = encode(tmp_path, "flac", tone(1), 8000)
    content = bytearray(path.read_bytes())
    content[22:26] = bytes(4)  # The total number of samples, in STREAMINFO.
    path.write_bytes(content)
    np.testing.assert_allclose(load_audio(AudioSource(cat(path)), 8000), tone(1), atol=1e-4)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-decoder x |", "exit status 127.*not found"),
        ("cat a.wav; echo broken >&2; exit 3 |", "exit status 3, broken"),
        ("(cat a.wav; exit 4) | cat |", "exit status 4"),
        ("true |", "printed nothing.*exit status 0"),
    ],
)
def test_a_failed_command_gives_status_and_text(tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(save_wav(tmp_path / "a.wav", tone()).parent)
    with pytest.raises(AudioError, match=message):
        load_audio(AudioSource(command), 8000)


@pytest.mark.parametrize("gains", [(1, 1), (0, 1), (1, -1), (0, 0, 0, 0, 0, 1)])
def test_the_mix_still_holds_the_speech(tmp_path, gains):
    samples = load_audio_file(save_wav(tmp_path / "a.wav", np.outer(tone(1), gains)), 8000)
    assert samples.shape == (8000,)
    assert abs(np.corrcoef(samples, tone(1))[0, 1]) > 0.999


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 48000])
@pytest.mark.parametrize("channels", [1, 2])
def test_resampling_keeps_duration_pitch_and_segment_times(tmp_path, rate, channels):
    signal = np.concatenate([np.zeros(rate // 2), tone(1, 440, rate), np.zeros(rate // 2)])
    path = save_wav(tmp_path / "a.wav", np.outer(signal, np.ones(channels)), rate)
    samples = load_audio(AudioSource(str(path), 0.5, 1.5), 16000)
    assert (len(samples), pitch(samples, 16000)) == (16000, 440)
    np.testing.assert_allclose(samples[200:-200], tone(1, 440, 16000)[200:-200], atol=0.01)


@pytest.mark.parametrize(
    "options", [{}, {"write_function": "soundfile", "write_kwargs": {"format": "flac"}}]
)
def test_archives_written_by_kaldiio(tmp_path, options):
    clips = {f"u{n}": np.round(tone(0.1 * n, 300 * n) * 32768).astype(np.int16) for n in (1, 2, 3)}
    index = io.StringIO()
    arrays = {key: (8000, clip) for key, clip in clips.items()}
    kaldiio.save_ark(str(tmp_path / "a.ark"), arrays, scp=index, **options)
    locations = dict(line.split(None, 1) for line in index.getvalue().splitlines())
    for key, clip in clips.items():
        np.testing.assert_array_equal(load_audio(AudioSource(locations[key]), 8000), clip / 32768)


def test_a_pickle_in_an_archive_is_not_loaded(tmp_path, monkeypatch):
    kaldiio.save_ark(str(tmp_path / "a.ark"), {"u1": (8000, tone())}, write_function="pickle")
    monkeypatch.setattr(pickle, "load", lambda *_: pytest.fail("unpickled"))
    with pytest.raises(AudioError, match="no audio at that offset"):
        load_audio(AudioSource(f"{tmp_path}/a.ark:3"), 8000)


def test_a_file_name_is_never_run(tmp_path):
    with pytest.raises(AudioError, match="does not exist"):
        load_audio_file(f"touch {tmp_path}/ran |", 8000)
    assert not (tmp_path / "ran").exists()


def test_interleaved_segments_run_each_command_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    signals = {"a": tone(1, 301), "b": tone(1, 703)}
    for name, signal in signals.items():
        save_wav(tmp_path / f"{name}.wav", signal)
    items = [
        (name, AudioSource(f"echo {name} >> runs; cat {name}.wav |", start, start + 0.25))
        for start in (0.5, 5, 0)
        for name in ("a", "b", "missing")
    ]
    for (name, source), (key, result) in zip(items, load_many(items, 8000), strict=True):
        assert key == name
        if name == "missing" or source.start == 5:
            assert isinstance(result, AudioError)
        else:
            first = int(source.start * 8000)
            np.testing.assert_allclose(result, signals[name][first : first + 2000], atol=1e-4)
    assert (tmp_path / "runs").read_text().split() == ["a", "b", "missing"]


def test_limits_on_duration_and_command_output(tmp_path, monkeypatch):
    path = save_wav(tmp_path / "a.wav", tone(2))
    monkeypatch.setattr(cutting, "MAX_CLIP_SECONDS", 1)
    monkeypatch.setattr(commands, "MAX_BYTES", 1000)
    assert len(load_audio(AudioSource(str(path), 1, 2), 8000)) == 8000
    for location in (str(path), "yes |"):
        with pytest.raises(AudioError, match="limit"):
            load_audio(AudioSource(location), 8000)


def test_nan_samples_are_refused(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.full(100, np.nan), 8000, subtype="FLOAT")
    with pytest.raises(AudioError, match="NaN"):
        load_audio_file(tmp_path / "a.wav", 8000)


def test_write_wav_clips_instead_of_wrapping(tmp_path):
    write_wav(tmp_path / "a.wav", np.array([2.0, -2.0, 0.5]), 8000)
    assert soundfile.read(tmp_path / "a.wav", dtype="int16")[0].tolist() == [32767, -32768, 16384]


@pytest.mark.parametrize("scale", [32768, 1e30])
def test_samples_far_beyond_full_scale_are_refused(tmp_path, scale):
    samples = tone(1)
    samples[4001] *= scale
    soundfile.write(tmp_path / "a.wav", samples, 8000, subtype="FLOAT")
    with pytest.raises(AudioError, match="out of range"):
        inspect_audio(str(tmp_path / "a.wav"))
    with pytest.raises(AudioError, match="out of range"):
        to_mono_at(samples, 8000, 16000)


def test_arrays_of_each_ordinary_type_give_the_same_samples():
    pcm = np.round(tone(1) * 32768).astype(np.int16)
    for samples in pcm, pcm.astype(np.int32) << 16, pcm / 32768, np.outer(pcm / 32768, [1, -1]):
        np.testing.assert_array_equal(to_mono_at(samples, 8000, 8000), pcm / 32768)
    np.testing.assert_array_equal(to_mono_at(pcm / 4096, 8000, 8000), pcm / 4096)
    with pytest.raises(AudioError, match="int16"):
        to_mono_at(np.array(pcm.tolist()), 8000, 8000)


@pytest.mark.parametrize("rate", [0, 16, 999, 768_001])
def test_an_array_has_the_limits_of_a_file_on_its_rate(rate):
    assert len(from_array(np.zeros(1000), 1000, 16000)) == 16000
    with pytest.raises(AudioError, match=f"sample rate is {rate}; give it in Hz"):
        from_array(np.zeros(1000), rate, 16000)


@pytest.mark.parametrize("gains", [(1, 0.5), (0.99, -1)])
def test_a_long_file_is_never_held_whole(tmp_path, monkeypatch, gains):
    stereo = np.outer(np.random.default_rng(0).uniform(-0.5, 0.5, 441_000), gains)
    stereo = soundfile.read(save_wav(tmp_path / "a.wav", stereo, 44100), dtype="float32")[0]
    monkeypatch.setattr(decoding, "_BLOCK_VALUES", 10_000)
    tracemalloc.start()
    samples = load_audio_file(tmp_path / "a.wav", 16000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    mono = stereo.mean(axis=1) if gains[1] > 0 else stereo[:, 1].copy()
    np.testing.assert_array_equal(samples, soxr.resample(mono, 44100, 16000))
    assert peak < stereo.nbytes / 3


def test_mixtures_cut_from_a_lossy_recording_decode_it_once(tmp_path, monkeypatch):
    path, decodes = encode(tmp_path, "mp3", tone(2, 440, 16000), 16000), []
    whole, blocks = load_audio_file(path, 16000), decoding.Recording.blocks
    monkeypatch.setattr(
        decoding.Recording, "blocks", lambda self: decodes.append(self.location) or blocks(self)
    )
    for start in 1, 0:
        mixture = AudioSource(format_mixture([Track(str(path), start, start + 0.5)]))
        np.testing.assert_array_equal(load_audio(mixture, 16000), whole[start * 16000 :][:8000])
    assert decodes.count(str(path)) == 1
