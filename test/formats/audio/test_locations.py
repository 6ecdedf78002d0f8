"""Relative locations are read from the recipe's folder, wherever the process runs."""

import subprocess
import sys

import numpy as np
import pytest
from sample_data import save_wav, tone

from speechlm.formats.audio import AudioSource
from speechlm.formats.audio.commands import CONSENT_VARIABLE
from speechlm.formats.audio.loading import load_audio
from speechlm.formats.audio.locations import Track, format_mixture, started_from
from speechlm.formats.audio.resolver import Resolver


@pytest.mark.parametrize("location", ["a.wav", "cat a.w*v |", format_mixture([Track("a.wav")])])
def test_a_relative_location_starts_at_the_root(tmp_path, monkeypatch, location):
    monkeypatch.setenv(CONSENT_VARIABLE, "1")
    root = tmp_path / "my recipe"
    save_wav(root / "a.wav", tone())
    resolved = Resolver.for_index(tmp_path / "elsewhere", root).resolve(location)
    samples = load_audio(AudioSource(started_from(root, resolved)), 8000)
    np.testing.assert_allclose(samples, tone(), atol=1e-4)


def test_naming_audio_imports_no_decoder():
    script = "import sys, speechlm.formats.audio.commands; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_a_malformed_mixture_is_not_taken_for_a_path(tmp_path):
    assert started_from(tmp_path, location := 'mix:{"tracks": []}') == location


@pytest.mark.parametrize(
    ("stored", "typed"),
    [
        ("e\u0301/c\u0327a.wav", "é/ça.wav"),
        ("é/ça.wav", "e\u0301/c\u0327a.wav"),
        ("é/c\u0327a.wav", "{}/é/ça.wav"),
        ("a b.wav", "file://{}/a%20b.wav"),
        ("a%20b.wav", "file://{}/a%20b.wav"),
        ("a.wav", "\u202a{}/a.wav"),
    ],
)
def test_a_path_is_found_as_other_systems_spell_it(tmp_path, stored, typed):
    (path := tmp_path / stored).parent.mkdir(exist_ok=True)
    path.touch()
    assert Resolver([tmp_path]).find(typed.format(tmp_path)) == str(path)
