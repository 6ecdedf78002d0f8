"""The process that decodes uploads."""

import io
import os
import re
import signal
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
from serving import tone, write_compressed

from speechlm import UserError
from speechlm.serve.uploads import UploadDecoder, Uploads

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


def test_a_file_that_ends_the_process_is_refused_and_the_next_is_read(decoder, wav, monkeypatch):
    decode(decoder, wav.getvalue(), "first.wav")
    process = decoder._process
    os.kill(process.pid, signal.SIGSTOP)
    read = process.stdout.readline
    monkeypatch.setattr(process.stdout, "readline", lambda: process.kill() or read())
    with (
        pytest.raises(UserError, match=r"too much memory or time to decode \(b\.wav\)"),
    ):
        decode(decoder, wav.getvalue(), "b.wav")
    assert decode(decoder, wav.getvalue(), "last.wav") == 0.5
