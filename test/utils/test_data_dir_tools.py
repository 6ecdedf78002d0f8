import os
import subprocess
import sys
from pathlib import Path

import pytest
from sample_data import append, kaldi_dir, save_wav, snapshot, table, tone, write_files
from support import REPO


def tool(name, *args):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [REPO / "utils" / f"{name}.sh", *args]
    return subprocess.run(command, env={**os.environ, "PATH": path}, check=False).returncode


@pytest.fixture
def data(tmp_path):
    folder = kaldi_dir(tmp_path / "data", ["b1", "a2", "a1", "b2"], speaker=lambda key: key[0])
    return write_files(folder, {"spk2gender": "a f\nb m\n"})


def test_validate_fails_until_fix_has_run_and_fix_keeps_a_backup(data):
    append(data / "text", "c1 no audio\n")
    original = (data / "text").read_bytes()
    assert tool("validate_data_dir", "--no-feats", data) == 1
    assert tool("fix_data_dir", data) == tool("fix_data_dir", data) == 0
    assert tool("validate_data_dir", data) == 0
    assert list(table(data / "text")) == ["a1", "a2", "b1", "b2"]
    assert table(data / "spk2utt") == {"a": "a1 a2", "b": "b1 b2"}
    assert (data / ".backup/text").read_bytes() == original
    assert "c1" in (data / ".backup/dropped.tsv").read_text()


@pytest.mark.parametrize(
    ("option", "count", "choices"),
    [
        ("--first", "3", ["a1 a2 b1"]),
        ("--last", "1", ["b2"]),
        ("--shortest", "1", ["b1"]),
        ("--speakers", "1", ["a1 a2", "b1 b2"]),
        ("--per-spk", "1", ["a1 b1", "a1 b2", "a2 b1", "a2 b2"]),
        ("--seed=1", "1", ["a1", "a2", "b1", "b2"]),
    ],
)
def test_subset(data, tmp_path, option, count, choices):
    save_wav(data / "audio/b1.wav", tone(0.05))
    assert tool("subset_data_dir", option, data, count, tmp_path / "out") == 0
    ids = list(table(tmp_path / "out/wav.scp"))
    assert " ".join(ids) in choices
    assert set(table(tmp_path / "out/spk2gender")) == {key[0] for key in ids}


def test_subset_by_list_keeps_only_the_recordings_it_needs(tmp_path):
    files = {"wav.scp": "r /r.wav\nq /q.wav\n", "segments": "a r 0 1\nb q 0 1\n", "list": "b\n"}
    data = write_files(tmp_path / "data", files)
    assert tool("subset_data_dir", "--utt-list", data / "list", data, tmp_path / "out") == 0
    assert table(tmp_path / "out/wav.scp") == {"q": "/q.wav"}


def test_copy_with_affixes(data, tmp_path):
    options = ["--utt-suffix", "-copy", "--spk-prefix", "x"]
    assert tool("copy_data_dir", *options, data, tmp_path / "out") == 0
    assert table(tmp_path / "out/text")["a1-copy"] == "say a1"
    assert table(tmp_path / "out/spk2utt")["xa"] == "a1-copy a2-copy"
    assert table(tmp_path / "out/spk2gender") == {"xa": "f", "xb": "m"}


def test_a_copys_segments_follow_their_renamed_recordings(tmp_path):
    files = {"wav.scp": "r /a.wav\n", "segments": "u r 1 2\n", "text": "u hi\n"}
    source, out = write_files(tmp_path / "in", files), tmp_path / "out"
    assert tool("copy_data_dir", "--utt-prefix", "x-", source, out) == 0
    assert table(out / "wav.scp")[table(out / "segments")["x-u"].split()[0]] == "/a.wav"


def test_combine_directories_with_and_without_segments(data, tmp_path):
    files = {"wav.scp": f"r {data}/audio/a1.wav\n", "segments": "c r 0 0.05\n", "text": "c x\n"}
    other = write_files(tmp_path / "other", files)
    assert tool("combine_data", tmp_path / "out", data, other) == 0
    assert list(table(tmp_path / "out/segments")) == ["a1", "a2", "b1", "b2", "c"]
    assert tool("validate_data_dir", tmp_path / "out") == 0


def test_combine_refuses_clashing_ids_and_a_users_directory(data, tmp_path):
    other = kaldi_dir(tmp_path / "other", ["a1"])
    before = snapshot(tmp_path)
    assert tool("combine_data", tmp_path / "out", data, other) == 2
    assert tool("combine_data", other, data) == 2
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("option", "known"), [("--utt-list", "a1"), ("--spk-list", "a")])
def test_subset_says_what_of_its_list_is_missing(data, tmp_path, option, known, capfd):
    listing = write_files(tmp_path, {"list": f"{known}\nzed\nc\n"}) / "list"
    assert tool("subset_data_dir", option, listing, data, tmp_path / "out") == 0
    said = capfd.readouterr().err
    assert f"{listing}:2: 'zed' is not in" in said and "2 of the list's 3" in said
