"""The repository holds no corpus, and no output of a run."""

import re
import subprocess

import pytest
from sample_data import write_files
from support import REPO

from speechlm.formats.listing import AUDIO_SUFFIXES

DATA_SUFFIXES = *AUDIO_SUFFIXES, ".parquet", ".arrow", ".tar", ".scp"
SYNTHETIC = "egs/demo/clips/", "test/fixtures/"
EMBEDDED_AUDIO = rb"data:audio[\w/]*;base64,[\w+/]{200}"


def git(repo, *arguments):
    return subprocess.check_output(["git", "-C", repo, *arguments], text=True, timeout=60)


def strays(repo):
    local_path = rb"(?<![\w./}~-])" + re.escape(bytes(repo)) + b"/"
    for name in git(repo, "ls-files", "-z").split("\0")[:-1]:
        content = (repo / name).read_bytes() if (repo / name).is_file() else b""
        if name.lower().endswith(DATA_SUFFIXES) and not name.startswith(SYNTHETIC):
            yield name, "a corpus's file"
        elif re.search(EMBEDDED_AUDIO, content):
            yield name, "audio in a page or a manifest"
        elif re.search(local_path, content):
            yield name, "the path of this checkout"


@pytest.mark.skipif(not (REPO / ".git").exists(), reason="this is no git checkout")
def test_nothing_stray_is_tracked():
    assert not dict(strays(REPO))


def test_each_kind_of_stray_file_is_found(tmp_path):
    stray = {
        "audit/clip.WAV": "",
        "audit/index.html": f'<audio src="data:audio/flac;base64,{"ZkxhQw" * 50}">',
        "exp/train.log": f"Reading {tmp_path}/data\n",
    }
    write_files(tmp_path, stray | {"egs/demo/clips/a.ogg": "", "a.md": "data:audio/wav;base64,..."})
    git(tmp_path, "init", "--quiet")
    git(tmp_path, "add", ".")
    write_files(tmp_path, {"untracked.wav": ""})
    assert dict(strays(tmp_path)).keys() == stray.keys()
