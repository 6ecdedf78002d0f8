"""A corpus's commands run only with consent, and end with their job."""

import os
import select
import signal
import subprocess
import sys
from functools import partial

import pytest
from sample_data import save_wav, tone, write_files

from speechlm.bin import validate
from speechlm.formats.audio import AudioError, AudioSource, commands
from speechlm.formats.audio.commands import CONSENT_VARIABLE, CommandsNotAllowed
from speechlm.formats.audio.loading import load_audio, load_many
from speechlm.formats.datadir.validation import validate_dir


@pytest.fixture(autouse=True)
def no_consent(tmp_path, monkeypatch):
    monkeypatch.setenv(CONSENT_VARIABLE, "")
    monkeypatch.chdir(save_wav(tmp_path / "a.wav", tone(1)).parent)


@pytest.mark.parametrize("table", ["wav.scp", "spk1.scp"])
@pytest.mark.parametrize("segments", [{}, {"segments": "u1 u1 0 1\nu2 u2 0 1\n"}])
def test_nothing_runs_without_consent(tmp_path, monkeypatch, table, segments):
    files = {"wav.scp": "u1 a.wav\nu2 a.wav\n", table: "u1 a.wav\n\nu2 touch ran; cat a.wav | \r\n"}
    data = write_files(tmp_path / "data", files | segments)
    with pytest.raises(CommandsNotAllowed) as refusal:
        validate_dir(data)
    wanted = f"{data / table}:3", "touch ran; cat a.wav |", "--allow_commands true", "data.allow_"
    assert all(part in str(refusal.value) for part in wanted)
    assert not (tmp_path / "ran").exists()
    monkeypatch.setattr(sys, "argv", ["validate", str(data), "--strict", "--allow-commands"])
    assert validate.main() == 0 and (tmp_path / "ran").exists()


def test_a_command_that_only_resolving_uncovers_needs_consent_too(tmp_path):
    (tmp_path / "x; touch ran |").touch()
    (tmp_path / "link").symlink_to("x; touch ran |")
    for value in '"x; touch ran |"', "data/../link":
        with pytest.raises(CommandsNotAllowed):
            validate_dir(write_files(tmp_path / "data", {"wav.scp": f"u1 {value}\n"}), jobs=2)
    assert not (tmp_path / "ran").exists()


def test_the_refusal_is_never_listed_and_shows_control_characters():
    with pytest.raises(CommandsNotAllowed, match=r"touch ran\\x1b\[2K"):
        list(load_many([("u1", AudioSource("touch ran\x1b[2K |"))], 8000))


@pytest.fixture
def wait_for_pipe(tmp_path):
    """What is next written to the named pipe `alive`; nothing once all its writers have ended."""
    os.mkfifo(tmp_path / "alive")
    descriptor = os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK)

    def wait():
        assert select.select([descriptor], [], [], 60)[0]
        return os.read(descriptor, 99)

    yield wait
    os.close(descriptor)


@pytest.mark.parametrize(
    "hang", ["sleep 99", "cat a.wav; exec >&-; sleep 99", "while sleep 0.05; do echo; done"]
)
def test_a_command_that_hangs_is_listed_and_ended(monkeypatch, wait_for_pipe, hang):
    commands.allow_commands()
    monkeypatch.setattr(commands, "MAX_SILENT_SECONDS", 1)
    monkeypatch.setattr(commands, "MAX_SECONDS", 1)
    with pytest.raises(AudioError, match="timed out"):
        load_audio(AudioSource(f"exec 3> alive; sleep 99 >&3 & {hang} |"), 8000)
    assert wait_for_pipe() == b""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT])
def test_a_command_and_its_children_end_with_the_job(tmp_path, wait_for_pipe, number):
    entry = "u1 exec 3> alive; trap '' INT TERM; sleep 99 | cat & echo >&3; wait |\n"
    data = write_files(tmp_path / "data", {"wav.scp": entry})
    command = [sys.executable, "-m", validate.__name__, data, "--allow-commands", "--nj", "2"]
    # A shell that starts the tests in the background has them ignore SIGINT.
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, preexec_fn=restore) as job:
        try:
            assert wait_for_pipe() == b"\n"
            job.send_signal(number)
            assert job.wait(60) and wait_for_pipe() == b""
        finally:
            job.kill()
