"""Writing into folders that a user named, without losing anything of theirs."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.datadir import DERIVED_TABLE, known_modality
from speechlm.formats.listing import paths_in
from speechlm.storage import file_digest, write_text
from speechlm.text_files import refusing_to_read

RECORD = ".written_by_speechlm"


@contextmanager
def apart_from_sources(outputs: Sequence[Path]) -> Iterator[None]:
    """Stop on reading a table of these folders, by whatever name: a rerun would read its result."""

    def is_table(name: str) -> bool:
        return bool(known_modality(name) or DERIVED_TABLE.fullmatch(name) or name == "segments")

    folders = filter(Path.is_dir, outputs)
    with refusing_to_read(path for folder in folders for path in paths_in(folder, is_table)):
        yield


@contextmanager
def guarded_outputs(outputs: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield an empty folder for each output. Their files then move there: all of them, or none.

    Only files that an earlier call wrote, and that nobody has edited, are replaced or removed.
    """
    with ExitStack() as stack:
        folders = []
        for output in outputs:
            if output.exists() and not output.is_dir():
                raise UserError(f"{output} is a file. Name a folder for the output.")
            output.parent.mkdir(parents=True, exist_ok=True)
            beside = output if output.exists() else output.parent
            scratch = stack.enter_context(
                tempfile.TemporaryDirectory(prefix=".partial-", dir=beside)
            )
            folders.append(Path(scratch, "new"))
            folders[-1].mkdir()
        yield folders
        for move in list(map(_checked_move, folders, outputs)):
            move()


def _checked_move(fresh: Path, output: Path) -> Callable[[], None]:
    """Stops now if it cannot be made."""
    new, record = {_entry(path) for path in fresh.iterdir()}, output / RECORD
    old = set(record.read_text("utf-8", "replace").splitlines() if record.exists() else [])
    # A foreign `segments` would change the meaning of the new wav.scp.
    names = {"segments", *(entry.partition(" ")[2] for entry in old | new)}
    replaced = []
    for path in paths_in(output, names.__contains__) if output.exists() else []:
        entry = _entry(path) if path.is_file() else None
        if entry in old:
            replaced.append(path)
        elif entry in new:  # Nothing to do, and it stays the user's own.
            new.remove(entry)
            (fresh / path.name).unlink()
        else:
            raise UserError(
                f"{path} was written or edited by someone else, and is not overwritten. "
                "Name another output folder, or move that file away."
            )

    def move() -> None:
        if not output.exists():
            _record(fresh, new)
            fresh.rename(output)
            return
        _record(output, old | new)  # So that a rerun after a kill knows both.
        for path in replaced:
            path.unlink()
        for path in list(fresh.iterdir()):
            path.rename(output / path.name)
        _record(output, new)

    return move


def _entry(path: Path) -> str:
    return f"{file_digest(path)} {path.name}"


def _record(directory: Path, entries: set[str]) -> None:
    write_text(directory / RECORD, "".join(f"{entry}\n" for entry in sorted(entries)))
