from pathlib import Path

import pytest

from speechlm.scoring.privacy import Redactor


@pytest.fixture
def redact(monkeypatch):
    monkeypatch.setattr("getpass.getuser", lambda: "alice")
    monkeypatch.setattr("socket.gethostname", lambda: "gpu7.lab.example")
    return Redactor({"WORKDIR": Path("/srv/my plan"), "CORPUS": Path("/srv/my plan/raw")})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/srv/my plan/raw/a/1.wav: empty", "$CORPUS/a/1.wav: empty"),
        ("see /srv/my plan/data/test/text:3", "see $WORKDIR/data/test/text:3"),
        ("/srv/my plan2/a.wav is gone", ".../a.wav is gone"),
        ("'/mnt/old disk/O'Neil (b)/x y.wav': no file", "'.../x y.wav': no file"),
        ("sox /a/b/1.wav ~bob/c/2.wav --out=/d/e |", "sox .../1.wav .../2.wav --out=.../e |"),
        ("ark:/a/b.ark:12 file:///a/c.wav", "ark:.../b.ark:12 file:.../c.wav"),
        ("https://me:key@store.example/a/b.wav", "https:.../b.wav"),
        ("../../home/bob/a.wav, my plan/b.wav", ".../a.wav, .../b.wav"),
        ("alice@gpu7.lab.example: denied on gpu7", "...@...: denied on ..."),
        ("cannot open /home/alice", "cannot open .../..."),
        ("asr/test: 3 / 4 of my plan, with malice", "asr/test: 3 / 4 of my plan, with malice"),
    ],
)
def test_paths_and_names_are_taken_out(redact, text, expected):
    assert redact(text) == expected


def test_a_hub_name_or_an_id_stays(redact):
    assert redact.name("alice/whisper-tiny") == "alice/whisper-tiny"
    assert redact.name("/home/alice/whisper-tiny") == ".../whisper-tiny"
