"""A length that disagrees with the data is never passed over, and sound files stay as they are."""

import io
import re

import av
import numpy as np
import pytest
import soundfile
from sample_data import tone

from speechlm.formats.audio import AudioError, AudioSource, load_audio_file
from speechlm.formats.audio.loading import inspect_audio, load_audio, load_many

RATE = 16000
KINDS = {
    "wav": ("WAV", "PCM_16"),
    "adpcm": ("WAV", "IMA_ADPCM"),
    "rf64": ("RF64", "PCM_16"),
    "flac": ("FLAC", "PCM_16"),
    "sphere": ("NIST", "PCM_16"),
    "aiff": ("AIFF", "PCM_16"),
    "caf": ("CAF", "PCM_16"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "vorbis": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
    "au": ("AU", "PCM_16"),
    "w64": ("W64", "PCM_16"),
}
CONTAINERS = {
    "m4a": ("mp4", "aac", {}),
    "fragmented": ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov"}),
    "alac": ("mp4", "alac", {}),
    "aac": ("adts", "aac", {}),
    "webm": ("webm", "libopus", {}),
    "live": ("webm", "libopus", {"live": "1"}),
    "mkv": ("matroska", "flac", {}),
    "wma": ("asf", "wmav2", {}),
    "oga": ("ogg", "flac", {}),
    "ima4": ("caf", "adpcm_ima_qt", {}),
    "alac_caf": ("caf", "alac", {}),
}
ID3V1 = b"TAG" + bytes(125)
ID3V2 = b"ID3\3\0\0\0\0\1\0" + bytes(128)


def encode(kind, samples, rate=RATE, **options):
    file = io.BytesIO()
    if kind in KINDS:
        soundfile.write(file, samples, rate, KINDS[kind][1], format=KINDS[kind][0], **options)
        return file.getvalue()
    name, codec, options = CONTAINERS[kind]
    with av.open(file, "w", name, options) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        if codec == "wmav2":  # It has no default.
            stream.bit_rate = 32000
        frame = av.AudioFrame.from_ndarray(samples[None].astype("f4"), "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def without_xing(mp3):
    return mp3[re.search(rb"(?s)(?:Xing|Info).{100,}?(\xff[\xe3\xf3\xfb])", mp3).start(1) :]


def noise(seconds):
    return np.random.default_rng(0).uniform(-0.3, 0.3, round(seconds * RATE))


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)


@pytest.fixture
def save(tmp_path):
    def write(content):
        (tmp_path / "audio").write_bytes(content)
        return str(tmp_path / "audio")

    return write


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tail", [b"", ID3V1, bytes(1500)], ids=["plain", "tagged", "padded"])
def test_a_sound_file_gives_the_samples_of_libsndfile(save, kind, tail):
    path = save(encode(kind, noise(0.7)) + (tail[:128] if kind == "opus" else tail))
    with soundfile.SoundFile(path) as file:
        expected = file.read(file.frames, "float32")
    np.testing.assert_array_equal(load_audio_file(path, RATE), expected)


def test_floats_in_a_w64_with_an_extensible_header(save):
    samples = noise(0.5).astype("f4")
    with av.open(file := io.BytesIO(), "w", "w64") as container:
        stream = container.add_stream("pcm_f32le", RATE, layout="quad")
        frame = av.AudioFrame.from_ndarray(samples.repeat(4)[None], "flt", "quad")
        frame.sample_rate = RATE
        container.mux(stream.encode(frame))
    np.testing.assert_allclose(load_audio_file(save(file.getvalue()), RATE), samples, atol=1e-6)
    with pytest.raises(AudioError, match="cut off"):
        inspect_audio(save(file.getvalue()[:-1600]))


def test_the_blocks_of_a_voc_are_no_samples(save):
    samples = (noise(0.5) * 32768).astype("i2")
    with av.open(file := io.BytesIO(), "w", "voc") as container:
        stream = container.add_stream("pcm_s16le", RATE, layout="mono")
        for part in np.split(samples, 4):
            frame = av.AudioFrame.from_ndarray(part[None], "s16", "mono")
            frame.sample_rate = RATE
            container.mux(stream.encode(frame))
    np.testing.assert_array_equal(load_audio_file(save(file.getvalue()), RATE), samples / 32768)


def test_metadata_is_not_taken_for_samples_or_for_another_file(save):
    wav, flac = encode("wav", noise(0.5)), encode("flac", noise(0.5))
    picture = np.random.default_rng(1).bytes(40000)
    chunk = b"LIST" + len(picture).to_bytes(4, "little") + picture
    assert inspect_audio(save(wav + chunk + chunk)) == inspect_audio(save(wav))
    # As `flac --keep-foreign-metadata` writes it.
    foreign = flac[:42] + b"\2\0\0\x30riff" + wav[:44] + flac[42:]
    assert inspect_audio(save(foreign)) == inspect_audio(save(flac))
    mp3 = encode("mp3", noise(0.5))
    assert inspect_audio(save(ID3V2 + mp3 + b"APETAGEX" + picture)) == inspect_audio(save(mp3))


def test_a_tag_need_not_be_utf_8(save):
    with soundfile.SoundFile(file := io.BytesIO(), "w", RATE, 1, format="FLAC") as sound:
        sound.title = "cafe"
        sound.write(noise(0.5))
    latin = file.getvalue().replace(b"cafe", b"caf\xe9")
    assert latin != file.getvalue()
    assert inspect_audio(save(latin)) == inspect_audio(save(file.getvalue()))


def test_mp3_without_a_xing_frame_is_read_to_its_end(save):
    # The first frame is the largest, so a guess from its size is far too short.
    samples = np.concatenate([noise(0.5), np.zeros(2 * RATE), tone(0.5, 700, RATE)])
    loud = without_xing(encode("mp3", samples, bitrate_mode="VARIABLE", compression_level=0))
    assert soundfile.info(save(loud)).duration < 2
    loaded = load_audio_file(save(loud), RATE)
    assert len(loaded) / RATE == pytest.approx(3.05, abs=0.06)
    assert pitch(loaded[-RATE // 2 :]) == 700

    steady = without_xing(encode("mp3", samples, bitrate_mode="CONSTANT", compression_level=0.5))
    with soundfile.SoundFile(path := save(steady)) as file:
        np.testing.assert_array_equal(
            load_audio_file(path, RATE), file.read(file.frames, "float32")
        )
    both = steady + ID3V1 + ID3V2 + loud
    assert inspect_audio(save(both)).frames / RATE == pytest.approx(6.1, abs=0.15)
    both = steady + without_xing(encode("mp3", np.zeros((44100, 2)), 44100))
    assert inspect_audio(save(both)).frames / RATE == pytest.approx(4.1, abs=0.15)


@pytest.mark.parametrize("mode", ["VARIABLE", "CONSTANT"])
@pytest.mark.parametrize("rate", [8000, 44100])
def test_mp3_inside_a_wav_is_read_to_its_end(save, mode, rate):
    samples = np.concatenate([noise(0.5 * rate / RATE), np.zeros(2 * rate), tone(0.5, 700, rate)])
    mp3 = without_xing(encode("mp3", samples, rate, bitrate_mode=mode, compression_level=0.1))
    with av.open(io.BytesIO(mp3)) as source, av.open(wav := io.BytesIO(), "w", "wav") as target:
        stream = target.add_stream_from_template(source.streams.audio[0])
        for packet in filter(lambda one: one.size, source.demux()):
            packet.stream = stream
            target.mux(packet)
    loaded = load_audio_file(save(wav.getvalue()), RATE)
    assert 3 <= len(loaded) / RATE <= 3 + 3 * 1152 / rate
    assert pitch(loaded[-RATE // 2 :]) == pytest.approx(700, abs=3)
    with pytest.raises(AudioError, match="cut off"):
        inspect_audio(save(wav.getvalue()[:-999]))


@pytest.mark.parametrize("kind", [*KINDS, *CONTAINERS])
def test_joined_files_are_read_one_after_the_other(save, kind):
    parts = encode(kind, tone(0.6, 300, RATE)), encode(kind, tone(1.4, 700, RATE))
    apart = np.concatenate([load_audio_file(save(part), RATE) for part in parts])
    path = save(b"".join(parts))
    assert len(load_audio_file(path, RATE)) == len(apart) == pytest.approx(2 * RATE, rel=0.12)
    sources = [("", AudioSource(path, 0.1, 0.5)), ("", AudioSource(path, 1.2, 1.7))]
    assert [pitch(clip) for _, clip in load_many(sources, RATE)] == [300, 700]
    assert pitch(load_audio(sources[1][1], RATE)) == 700
    if KINDS.get(kind):
        np.testing.assert_array_equal(load_audio_file(path, RATE), apart)


@pytest.mark.parametrize("kinds", ["mp3 mp3", "vorbis vorbis", "wav flac", "flac mp3", "mp3 opus"])
def test_joined_files_may_differ_in_format_rate_and_channels(save, kinds):
    first, second = kinds.split()
    stereo = np.outer(tone(1, 700, 48000), [1, 1])
    tags = ID3V1 + ID3V2 if first == second == "mp3" else b""
    path = save(encode(first, tone(1, 300, RATE)) + tags + encode(second, stereo, 48000))
    samples = load_audio_file(path, RATE)
    found = len(samples), pitch(samples[:RATE]), pitch(samples[RATE:])
    assert found == pytest.approx((2 * RATE, 300, 700), rel=0.002)


def test_joined_streams_with_placeholder_lengths(save):
    wav = encode("wav", noise(0.5))
    stream = wav[:40] + b"\xff" * 4 + wav[44:]
    assert inspect_audio(save(stream + stream)) == inspect_audio(save(wav + wav))


@pytest.mark.parametrize(
    ("kind", "stated", "understated"),
    [
        ("wav", b"data" + (64000).to_bytes(4, "little"), b"data" + (9000).to_bytes(4, "little")),
        ("flac", b"\xf0" + (32000).to_bytes(4), b"\xf0" + (31000).to_bytes(4)),
        ("sphere", b"count -i 32000", b"count -i 04500"),
        ("aiff", b"\1" + (32000).to_bytes(4), b"\1" + (4500).to_bytes(4)),
        ("aiff", b"SSND" + (64008).to_bytes(4), b"SSND" + (9008).to_bytes(4)),
        ("au", (64000).to_bytes(4), (9000).to_bytes(4)),
        ("mp3", b"\x0f" + (58).to_bytes(4), b"\x0f" + (20).to_bytes(4)),
    ],
)
def test_a_header_that_understates_the_data(save, kind, stated, understated):
    content = encode(kind, noise(2))
    assert stated in content[:1024]
    try:
        assert (
            0 <= inspect_audio(save(content.replace(stated, understated, 1))).frames - 32000 < 999
        )
    except AudioError as error:
        assert kind in ("aiff", "au") and "more than its header" in str(error)


@pytest.mark.parametrize(
    "kind", ["rf64", "caf", "ima4", "alac_caf", "au", "w64", "m4a", "webm", "mkv", "aac", "wma"]
)
def test_a_file_that_is_cut_off(save, kind):
    content = encode(kind, noise(2))
    with pytest.raises(AudioError, match=r"cut off|not audio"):
        inspect_audio(save(content[: len(content) * 9 // 10]))


@pytest.mark.parametrize(
    ("head", "speech", "comfort_noise"),
    [(b"#!AMR\n", b"\x3c" + bytes(31), b"\x44"), (b"#!AMR-WB\n", b"\x14" + bytes(32), b"\x4c")],
)
def test_amr_keeps_the_length_of_its_pauses(save, head, speech, comfort_noise):
    """Frames of 20 ms, as RFC 4867 lays them out: PyAV has no encoder."""
    content = head + (speech * 20 + comfort_noise + bytes(5) + b"\x7c" * 9) * 2 + speech * 40
    assert len(load_audio_file(save(content), RATE)) == 2 * RATE
    assert len(load_audio_file(save(content * 2), RATE)) == 4 * RATE
    with pytest.raises(AudioError, match="cut off"):
        inspect_audio(save(content[:-9]))


def test_a_playlist_opens_no_other_file(save, tmp_path):
    (tmp_path / "a.aac").write_bytes(encode("aac", noise(1)))
    playlists = {
        "a.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.aac\n#EXT-X-ENDLIST\n",
        "a.ffconcat": "ffconcat version 1.0\nfile a.aac\n",
    }
    for name, text in playlists.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(AudioError, match="not audio"):
            load_audio_file(tmp_path / name, RATE)


def film(name, codec, *tracks, default=0):
    """Each track is clips by their start in seconds, beside pictures that begin at 0."""
    file = io.BytesIO()
    with av.open(file, "w", name) as container:
        video = container.add_stream("mpeg4", 1, width=16, height=16)
        streams = [container.add_stream(codec, RATE, layout="mono") for _ in tracks]
        for number, stream in enumerate(streams):
            stream.disposition = int(number == default)
        container.mux([*video.encode(av.VideoFrame(16, 16, "yuv420p")), *video.encode(None)])
        for stream, clips in zip(streams, tracks, strict=True):
            samples = np.concatenate(list(clips.values()))
            times = np.concatenate(
                [round(at * RATE) + np.arange(len(x)) for at, x in clips.items()]
            )
            frame = av.AudioFrame.from_ndarray(samples[None].astype("f4"), "flt", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            for packet in [*stream.encode(frame), *stream.encode(None)]:
                if packet.size:
                    packet.pts = packet.dts = int(times[packet.pts])
                container.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize("name", ["matroska", "mp4"])
def test_speech_lies_at_the_times_of_its_film(save, name):
    first, second = np.split(noise(8192 / RATE), 2)  # A packet each.
    path = save(film(name, "alac", {1.5: first, 4.0: second}))
    expected = np.zeros(4 * RATE + len(second))
    expected[24000 : 24000 + len(first)], expected[4 * RATE :] = first, second
    np.testing.assert_allclose(load_audio_file(path, RATE), expected, atol=1e-4)
    np.testing.assert_allclose(load_audio(AudioSource(path, 4.0), RATE), second, atol=1e-4)


def test_a_gap_of_hours_is_refused(save):
    first, second = np.split(noise(8192 / RATE), 2)
    with pytest.raises(AudioError, match="gap of over an hour"):
        load_audio_file(save(film("matroska", "alac", {0: first, 7200: second})), RATE)


@pytest.mark.parametrize("name", ["matroska", "mp4"])
@pytest.mark.parametrize("default", [0, 1])
def test_the_default_track_is_read(save, name, default):
    tracks = [{0: tone(0.5, hertz, RATE)} for hertz in (300, 700)]
    samples = load_audio_file(save(film(name, "alac", *tracks, default=default)), RATE)
    assert pitch(samples) == pytest.approx((300, 700)[default], abs=5)
