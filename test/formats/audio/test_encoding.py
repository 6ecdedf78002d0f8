"""Speech is saved in the format that its file's name gives."""

import numpy as np
import pytest
import soundfile
from sample_data import tone

from speechlm.api.answer import Speech
from speechlm.errors import UserError

SPEECH = Speech(tone(1, 440, 22050).astype(np.float32), 22050)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.wav", "WAV"), ("a", "WAV"), ("a.FLAC", "FLAC"), ("a.mp3", "MP3"), ("a.ogg", "OGG")],
)
def test_the_suffix_chooses_the_format(tmp_path, name, kind):
    SPEECH.save(tmp_path / name)
    with soundfile.SoundFile(tmp_path / name) as file:
        assert file.format == kind and file.frames == pytest.approx(file.samplerate, rel=0.01)
        assert np.abs(np.fft.rfft(file.read())).argmax() == 440


def test_a_format_that_is_not_written_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.m4a: .* Use one of \.wav, \.flac"):
        SPEECH.save(tmp_path / "a.m4a")
    assert not any(tmp_path.iterdir())
