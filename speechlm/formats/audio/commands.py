"""Kaldi's `command |` entries. They run only with consent, and never outlive their job."""

import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, cast

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError
from speechlm.formats.audio.locations import is_command
from speechlm.formats.audio.resolver import Resolver
from speechlm.text_files import read_lines

# In the environment, because that reaches worker processes and is stored nowhere.
CONSENT_VARIABLE = "SPEECHLM_ALLOW_COMMANDS"

MAX_BYTES = 1 << 32
MAX_SILENT_SECONDS = 120
MAX_SECONDS = 3600


class CommandsNotAllowed(UserError):
    """Not an `AudioError`: it stops the job, where that would be listed."""

    def __init__(self, place: str, command: str) -> None:
        # Control characters could hide part of it from whoever is to judge it.
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in command)
        super().__init__(
            f"{place} is a shell command, which could do anything that you can: {shown}\n"
            "If you trust every command in this corpus, pass `--allow_commands true` to run.sh or "
            "`--allow-commands` to a speechlm command, or set `data.allow_commands: true` in your "
            "recipe's config."
        )


def allow_commands() -> None:
    """Give consent for this process and those that it starts."""
    os.environ[CONSENT_VARIABLE] = "1"


def commands_allowed() -> bool:
    return os.environ.get(CONSENT_VARIABLE) == "1"


def check_commands(table: Path) -> None:
    """Stop at the first command in an audio table, unless there is consent."""
    if not commands_allowed():
        resolve = Resolver.for_index(table.parent).resolve
        for number, line in read_lines(table):
            # Resolving strips quotes, which could uncover the pipe sign.
            if "|" in line and is_command(resolve(value := line.split(None, 1)[-1].strip())):
                raise CommandsNotAllowed(f"{table}:{number}", value)


def run_command(location: str) -> IO[bytes]:
    """The command's whole output, in a temporary file."""
    if not commands_allowed():
        raise CommandsNotAllowed("an audio entry", location)
    command = location.rstrip().removesuffix("|").rstrip()
    with ExitStack() as on_failure, tempfile.TemporaryFile() as messages:
        output = on_failure.enter_context(tempfile.TemporaryFile())
        with _started(command, messages) as process:
            _collect(process, command, output)
        messages.seek(max(0, messages.seek(0, os.SEEK_END) - 300))
        said = " ".join(messages.read().decode(errors="replace").split()) or "no error text"
        details = f"{command}: exit status {process.returncode}, {said}"
        # A pipeline's first command gets SIGPIPE when a later one has read all that it wants.
        if process.returncode not in (0, 128 + signal.SIGPIPE):
            raise AudioError(f"the command failed ({details})")
        if output.tell() == 0:
            raise AudioError(f"the command printed nothing ({details})")
        on_failure.pop_all()
    # Unbuffered, since libsndfile moves the same descriptor.
    return cast(IO[bytes], output.detach())


@contextmanager
def _started(command: str, messages: IO[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    """Run it in a process group whose leader kills the group when our end of a pipe closes.

    The kernel closes it however we end, so this also holds after SIGKILL.
    """
    with ExitStack() as stack:
        try:
            leader = stack.enter_context(
                subprocess.Popen(
                    ["/bin/sh", "-c", "read _; kill -9 0"], stdin=subprocess.PIPE, process_group=0
                )
            )
            process = stack.enter_context(
                subprocess.Popen(
                    ["bash", "-o", "pipefail", "-c", command],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=messages,
                    process_group=leader.pid,
                )
            )
        except (OSError, ValueError) as error:
            raise AudioError(f"the command cannot start ({command[:200]}: {error})") from error
        stack.callback(os.killpg, leader.pid, signal.SIGKILL)
        stack.callback(process.kill)  # It may have left the group.
        yield process


def _collect(process: subprocess.Popen[bytes], command: str, output: IO[bytes]) -> None:
    assert process.stdout is not None
    deadline, pipe = time.monotonic() + MAX_SECONDS, select.poll()
    pipe.register(process.stdout, select.POLLIN)
    try:
        while time.monotonic() < deadline and pipe.poll(1000 * MAX_SILENT_SECONDS):
            if not output.write(os.read(process.stdout.fileno(), 1 << 20)):
                process.wait(MAX_SILENT_SECONDS)
                return
            if output.tell() > MAX_BYTES:
                raise AudioError(f"the command prints more than the limit of 4 GiB ({command})")
    except subprocess.TimeoutExpired:
        pass
    raise AudioError(
        f"the command timed out ({command}; it may be silent for {MAX_SILENT_SECONDS} s, "
        f"and take {MAX_SECONDS} s in all)"
    )
