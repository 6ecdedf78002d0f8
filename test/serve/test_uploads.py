"""The process that decodes uploads."""

import io
import os
import re
import signal
import struct
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import soundfile
from serving import tone, write_compressed

from speechlm import UserError
from speechlm.formats.audio import to_mono_at
from speechlm.formats.audio.activity import voice_activity
from speechlm.formats.audio.spooled import SpooledSamples
from speechlm.serve.uploads import UploadDecoder, Uploads
from speechlm.tokenizers.folder import train_tokenizer
from speechlm.tokenizers.types.log_mel import LogMelConfig

STEREO = np.random.default_rng(0).uniform(-1, 1, (4000, 2)).astype("f4")


@pytest.fixture(scope="module")
def decoder():
    return UploadDecoder()


def decode(decoder, data, name):
    with Uploads(decoder) as uploads:
        uploads.as_wav(io.BytesIO(data), name)
    return uploads.seconds


@pytest.fixture
def wav():
    soundfile.write(data := io.BytesIO(), STEREO, 8000, "FLOAT", format="WAV")
    return io.BytesIO(data.getvalue())


def test_the_model_gets_every_sample_and_its_messages_tell_no_path(
    decoder, wav, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with (
        pytest.raises(UserError, match=r"^mine\.wav is too long$"),
        Uploads(decoder) as uploads,
    ):
        path = uploads.as_wav(wav, "mine.wav")
        assert uploads.seconds == 0.5
        assert np.array_equal(soundfile.read(path, dtype="f4")[0], STEREO)
        raise UserError(f"{path} is too long")
    assert not list(tmp_path.iterdir())


def test_a_small_file_cannot_take_much_memory(decoder, tmp_path):
    write_compressed(tmp_path / "a.m4a", "aac", tone(440, rate=16000), 16000)
    data = bytearray((tmp_path / "a.m4a").read_bytes())
    # Its tables now promise 60 million packets of 8 bytes, which FFmpeg would index in 2 GB.
    struct.pack_into(">II", data, data.find(b"stsz") + 8, 8, 60_000_000)
    struct.pack_into(">I", data, data.find(b"stsc") + 16, 60_000_000)
    struct.pack_into(">I", data, data.find(b"stts") + 12, 60_000_000)
    with pytest.raises(UserError, match=r"a\.m4a"):
        decode(decoder, data, "a.m4a")
    status = Path(f"/proc/{decoder._process.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) < 600_000


def test_a_file_that_ends_the_process_is_refused_and_the_next_is_read(decoder, wav):
    decode(decoder, wav.getvalue(), "first.wav")
    process = decoder._process
    os.kill(process.pid, signal.SIGSTOP)
    threading.Timer(0.05, process.kill).start()
    with (
        pytest.raises(UserError, match=r"too much memory or time to decode \(b\.wav\)"),
    ):
        decode(decoder, wav.getvalue(), "b.wav")
    assert decode(decoder, wav.getvalue(), "last.wav") == 0.5


def test_what_one_caller_left_unread_is_not_the_next_one_s_audio(decoder, wav, monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(SpooledSamples, "extend", fail)
        Uploads(decoder).heard(wav, "first.wav", 16000, None)
    samples, *_ = Uploads(decoder).heard(io.BytesIO(wav.getvalue()), "next.wav", 8000, None)
    assert np.array_equal(samples[:], STEREO.mean(axis=1))


def test_the_process_hears_what_the_model_s_own_would(decoder, wav, tmp_path):
    config = LogMelConfig(type="log_mel", trim_silence=True, normalize_loudness=True)
    tokenizer = train_tokenizer("audio", config, lambda _: [], tmp_path)
    samples, activity, tokens = Uploads(decoder).heard(wav, "a.wav", 16000, tokenizer)
    own = to_mono_at(STEREO, 8000, 16000)
    assert np.array_equal(samples[:], own)
    np.testing.assert_allclose(activity, voice_activity(own, 16000), atol=1e-5)
    np.testing.assert_allclose(tokens, tokenizer.encode(own), atol=1e-5)

    soundfile.write(speck := io.BytesIO(), STEREO[:1], 96000, format="WAV")
    with pytest.raises(UserError, match="shorter than one sample"):
        Uploads(decoder).heard(io.BytesIO(speck.getvalue()), "a.wav", 16000, tokenizer)
