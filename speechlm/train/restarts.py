"""What the ranks note about memory, for the launcher and for the next start."""

from pathlib import Path
from typing import NamedTuple

from speechlm.errors import UserError
from speechlm.storage import read_json, write_json, write_text

_NOTES = "log/micro_batch_tokens.{rank}.txt"
_START = "log/start.json"


class Start(NamedTuple):
    """As rank 0 saw it. A rank that is killed can tell nothing afterwards."""

    on_cpu: bool = False
    memory_mb: int | None = None
    """Before the first step, if it got so far."""


def note_start(experiment: Path, start: Start) -> None:
    write_json(experiment / _START, start._asdict())


def take_noted_start(experiment: Path) -> Start:
    if not (path := experiment / _START).is_file():
        return Start()
    start = Start(**read_json(path))
    path.unlink()
    return start


class RestartNeeded(UserError):
    """The other ranks wait in a collective that this one has left, so the step is lost."""

    def __init__(self, rank: int, tokens: int) -> None:
        super().__init__(
            f"rank {rank} ran out of memory. The next start goes on from the last checkpoint in "
            f"smaller pieces, as with train.micro_batch_tokens={tokens}."
        )
        self._rank, self._tokens = rank, tokens

    def leave_note(self, experiment: Path) -> None:
        write_text(experiment / _NOTES.format(rank=self._rank), f"{self._tokens}\n")


def noted_tokens(experiment: Path) -> int | None:
    return min((int(note.read_text()) for note in _notes(experiment)), default=None)


def take_noted_tokens(experiment: Path) -> int | None:
    """A note holds for one start, since a later one may have more memory."""
    tokens = noted_tokens(experiment)
    for note in _notes(experiment):
        note.unlink()
    return tokens


def _notes(experiment: Path) -> list[Path]:
    return list(experiment.glob(_NOTES.format(rank="*")))
