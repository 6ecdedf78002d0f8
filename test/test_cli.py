"""What every command does with a wrong word, and with a reader that has gone."""

import os
import subprocess
import sys

import pytest
from support import speechlm


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "Did you mean 'train'?"),
        (["doctor", "--timout", "1"], "Did you mean '--timeout'?"),
        (["doctor", "--timeout", "0"], "not a number of seconds above 0"),
        (["init", "an5", "new"], "Did you mean 'an4'?"),
        (["tokens", "--", "-dump"], "-dump holds no token store"),
    ],
)
def test_a_wrong_word_is_explained(tmp_path, words, message):
    result = speechlm(*words, cwd=tmp_path)
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.parametrize(("unbuffered", "status"), [("1", 141), ("", 0)])
def test_a_closed_pipe_ends_a_command_in_silence(unbuffered, status):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        result = subprocess.run(
            [sys.executable, "-m", "speechlm.bin.main", "--help"],
            stdout=pipe,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            timeout=60,
            check=False,
        )
    assert (result.returncode, result.stderr) == (status, b"")
