"""Writing that survives a kill, hashes of what was read, and locks."""

import fcntl
import hashlib
import json
import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from speechlm.errors import UserError

_read_only: list[Path] = []


def digest(value: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def file_status(path: str) -> bytes:
    """A file's name, size and time: a cheap stand-in for its content in a hash."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return os.fsencode(path)
    suffix = f" {status.st_size} {status.st_mtime_ns}\n" if stat.S_ISREG(status.st_mode) else ""
    return os.fsencode(path + suffix)


def status_digest(paths: Iterable[str]) -> str:
    """A hash of every file's name, size and time."""
    content = hashlib.sha256()
    for path in paths:
        content.update(file_status(path))
    return content.hexdigest()[:16]


def seal(folder: Path, names: Iterable[str] | None = None) -> dict[str, list[Any]]:
    """The size, time and hash of the files `names` in a folder, or of all, for `damage`."""
    if names is None:
        names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    found = ((name, (folder / name).stat()) for name in sorted(names))
    return {name: [s.st_size, s.st_mtime_ns, file_digest(folder / name)] for name, s in found}


def damage(folder: Path, sealed: Mapping[str, list[Any]]) -> str | None:
    """What has happened to a sealed file. Only one whose time has changed is read."""
    for name, (size, time_ns, content) in sealed.items():
        if not (path := folder / name).is_file():
            return f"{path} is missing"
        status = path.stat()
        if status.st_size != size or (
            status.st_mtime_ns != time_ns and file_digest(path) != content
        ):
            return f"{path} is damaged"
    return None


def found_in(name: str, *folders: Path | None) -> Path | None:
    """A relative path starts at the working directory, or else at one of `folders`."""
    paths = (folder / os.path.expanduser(name) for folder in (Path(), *folders) if folder)
    return next(filter(os.path.exists, paths), None)


def forbid_writing(*folders: Path) -> None:
    """For the rest of this process, `staged` refuses to write there, and `locked` makes no file."""
    _read_only.extend(folders)


def is_read_only(path: Path) -> bool:
    return any(map(path.is_relative_to, _read_only))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _follow_umask(path: Path) -> None:
    """safetensors and tempfile make what only their owner can read."""
    mode = stat.S_IMODE(path.lstat().st_mode)
    if mode in (0o600, 0o700):
        os.umask(umask := os.umask(0o077))
        path.chmod((0o666 if mode == 0o600 else 0o777) & ~umask)


@contextmanager
def staged(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` once it is complete.

    Whatever was at `path` is replaced. With `durable` the result also survives a power cut.
    """
    if is_read_only(path):
        raise PermissionError(f"a dry run does not write {path}")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    remove(partial)
    try:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            _follow_umask(written)
            if durable:
                _flush(written)
        if partial.is_dir():
            discard(path)
        partial.replace(path)
        if durable:
            _flush(path.parent)
    finally:
        remove(partial)


@contextmanager
def staged_dir(path: Path, *, durable: bool = False) -> Iterator[Path]:
    with staged(path, durable=durable) as partial:
        partial.mkdir()
        yield partial


def discard(path: Path) -> None:
    """Delete a folder so that a kill cannot leave half of it under its own name."""
    doomed = path.with_name(f".{path.name}.discarded")
    remove(doomed)
    if path.exists():
        path.rename(doomed)
        remove(doomed)


def write_text(path: Path, text: str) -> None:
    with staged(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    """Read a JSON file that speechlm wrote."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise UserError(
            f"{path} is damaged ({error}). Restore it, or delete its folder and run again."
        ) from error


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Read the JSON header of a stored format, of which this release knows up to `version`."""
    header = read_json(path)
    found = header.get("format_version") if isinstance(header, dict) else None
    if not isinstance(found, int):
        raise UserError(f"{path} has no format_version, so speechlm did not write it.")
    if found > version:
        raise UserError(
            f"{path} has format version {found}; this release reads up to {version}. "
            "Upgrade speechlm."
        )
    return header


@contextmanager
def locked(path: Path, *, busy: str | None = None) -> Iterator[None]:
    """Hold a lock that ends with the process. Waits for it, unless `busy` gives a refusal."""
    if is_read_only(path):
        yield
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # The processes of a killed run need a moment to go.
    deadline = time.monotonic() + 3
    with path.open("a") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if busy is not None and time.monotonic() > deadline:
                    raise UserError(busy) from None
                time.sleep(0.1)
        yield
