"""Downloading one file: it goes on where it stopped, and gets its name once it is whole."""

import http.client
import logging
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from speechlm.errors import UserError
from speechlm.extras import needs_extra
from speechlm.progress import Progress
from speechlm.storage import digest

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 60
RETRY_AFTER_SECONDS = 1, 4, 16
_MEGABYTE = 1 << 20
_WORTH_RETRYING = 408, 429, 500, 502, 503, 504

Opened = tuple[IO[bytes], int, int]
"""A stream, the byte at which it starts, and the size of the whole file or else 0."""


class DownloadError(UserError):
    pass


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def file_system(url: str) -> tuple[Any, str]:
    """fsspec's, and the path in it."""
    import fsspec

    try:
        with needs_extra("remote"):
            return fsspec.url_to_fs(url)
    except ValueError as error:
        raise UserError(f"{url} cannot be opened ({error}). Check how it begins.") from error


@contextmanager
def _open_http(url: str, start: int, seen: dict[str, str]) -> Iterator[Opened]:
    """`seen` keeps the file's version, so that the server sends a changed one from its start."""
    headers = {"Range": f"bytes={start}-", **seen} if start else {}
    try:
        request = urllib.request.Request(url, headers=headers)
        response = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code != http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            raise
        response = urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS)
    with response:
        if version := response.headers["ETag"] or response.headers["Last-Modified"]:
            seen["If-Range"] = version
        start *= response.status == http.HTTPStatus.PARTIAL_CONTENT
        yield response, start, 0 if response.length is None else start + response.length


@contextmanager
def _open_in_store(url: str, start: int, _: dict[str, str]) -> Iterator[Opened]:
    system, path = file_system(url)
    size = system.size(path)
    with system.open(path, "rb") as file:
        yield file, file.seek(start if start <= size else 0), size


def _is_final(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code not in _WORTH_RETRYING
    return isinstance(
        error, FileNotFoundError | PermissionError | ValueError | http.client.InvalidURL
    )


def download(
    url: str, file: Path, version: str = "", check: Callable[[Path], object] = bool
) -> None:
    """What an earlier run left is used only if it was of the same `version`, such as a checksum.

    `check` may refuse the whole file, which is then deleted.
    """
    partial = file.with_name(f".{digest([file.name, version])}.part")
    file.parent.mkdir(parents=True, exist_ok=True)
    pauses, most, seen = list(RETRY_AFTER_SECONDS), 0, dict[str, str]()
    with partial.open("ab" if version else "wb") as output:
        while True:
            try:
                _append(url, file.name, output, seen)
                break
            except UserError:
                raise
            except Exception as error:  # Each store's library has kinds of its own.
                if output.tell() > most:
                    pauses, most = list(RETRY_AFTER_SECONDS), output.tell()
                if _is_final(error) or not pauses:
                    raise DownloadError(f"{url} could not be downloaded ({error})") from error
                logger.info(f"{url}: {error}; trying again")
                time.sleep(pauses.pop(0))
    try:
        check(partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _append(url: str, name: str, output: IO[bytes], seen: dict[str, str]) -> None:
    opener = _open_http if is_http(url) else _open_in_store
    with opener(url, output.tell(), seen) as (stream, start, size):
        output.truncate(output.seek(start))
        with Progress(name, -(-size // _MEGABYTE), "MB", start // _MEGABYTE) as progress:
            while block := stream.read(_MEGABYTE):
                output.write(block)
                progress.advance(1 if size else 0)
        if output.tell() < size:
            raise OSError(f"the connection ended after {output.tell()} of {size} bytes")
