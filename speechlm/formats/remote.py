"""A corpus that a URL names, and audio that a manifest's URLs name, as files on this machine."""

import base64
import hashlib
import logging
import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from itertools import chain, takewhile
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from speechlm.errors import UserError
from speechlm.formats.audio.locations import is_url
from speechlm.formats.corpus import Corpus
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.spool import batched
from speechlm.formats.transfer import DownloadError, download, file_system, is_http
from speechlm.progress import counted
from speechlm.storage import digest, locked

logger = logging.getLogger(__name__)

_AT_ONCE = 8
_WILDCARD = re.compile(r"[*?\[]")
_VERSION_KEYS = "ETag", "etag", "generation", "blob_id", "mtime", "created", "size"


def _name_in(url: str) -> str:
    path = unquote(urlsplit(url).path) if is_http(url) else _fixed_part(url.partition("://")[2])
    return (
        re.sub(r"[^\w.+=-]+", "_", posixpath.basename(path.rstrip("/"))).lstrip(".")[-100:] or "_"
    )


def _fixed_part(path: str) -> str:
    return "/".join(takewhile(lambda part: not _WILDCARD.search(part), path.split("/")))


def place_of(url: str, store: Path) -> Path:
    """Where its copy lies. That keeps its name, which may say what set it is."""
    return store / "remote" / digest(url.rstrip("/")) / _name_in(url)


def located(source: str, store: Path) -> Path:
    """A path as it is; or an up-to-date copy of the file, folder or pattern that a URL names."""
    if not is_url(source):
        return Path(source)
    place = place_of(source, store)
    with locked(place.with_name(".lock")):
        try:
            if not is_http(source):
                _mirror(source, place)
            elif not place.exists():
                download(source, place)
        except DownloadError as error:
            raise UserError(f"{error}. Run the same command to try again.") from error
    return place


def _fetch_all(fetch: Callable[[str], Any], names: Collection[str]) -> Iterator[Any]:
    with ThreadPool(_AT_ONCE) as pool:
        batches = (pool.imap_unordered(fetch, batch) for batch in batched(names, 1000))
        yield from counted(chain.from_iterable(batches), "downloading", len(names), "files")


def _listing(url: str) -> dict[str, tuple[str, dict[str, Any]]]:
    """Each file's URL and details, by its path below what is named."""
    system, path = file_system(url)
    try:
        found = (system.glob if _WILDCARD.search(path) else system.find)(path, detail=True)
    except Exception as error:  # Each store's library has kinds of its own.
        raise UserError(
            f"{url} cannot be listed ({error}). Check the name, the network and your credentials."
        ) from error
    files = {
        posixpath.relpath(name, _fixed_part(path)): (system.unstrip_protocol(name), details)
        for name, details in found.items()
        if details["type"] != "directory" and not name.endswith("/")
    }
    if not files:
        raise UserError(f"{url} names no file. Check the name and your credentials.")
    if outside := [own for name, (own, _) in files.items() if name.split("/")[0] == ".."]:
        raise UserError(f"{outside[0]} would lie outside the copy of {url}. Rename it.")
    return files


def _mirror(url: str, place: Path) -> None:
    files, marks = _listing(url), place.with_name(".versions")
    marks.mkdir(exist_ok=True)
    # Each file's mark says which version of it the copy is.
    versions = {
        name: digest([name, [str(details.get(key)) for key in _VERSION_KEYS]])
        for name, (_, details) in files.items()
    }
    for mark in {path.name for path in marks.iterdir()} - set(versions.values()):
        (marks / mark).unlink()
    for path in place.rglob("[!.]*"):
        if path.is_file() and str(path.relative_to(place)) not in files:
            logger.info(f"{path.relative_to(place)} is no longer in {url}; its copy is deleted.")
            path.unlink()
    new = [n for n in files if not ((marks / versions[n]).exists() and (place / n).is_file())]
    if new:
        size = sum(files[name][1]["size"] for name in new) / 1e6
        logger.info(f"Downloading {len(new)} file(s), {size:,.0f} MB, from {url} to {place}")

    def fetch(name: str) -> None:
        _download_checked(*files[name], place / name, versions[name])
        (marks / versions[name]).touch()

    list(_fetch_all(fetch, new))


def _stated_checksum(details: dict[str, Any]) -> tuple[str, str, bool] | None:
    """The algorithm, the digest, and whether that is sure to be one of the content."""
    if lfs := details.get("lfs"):
        return "sha256", lfs["sha256"], True
    if details.get("md5Hash"):
        return "md5", base64.b64decode(details["md5Hash"]).hex(), True
    # S3's tag is the MD5 of a file that was uploaded in one part, unless a key encrypts it.
    match = re.fullmatch(r'"?([0-9a-f]{32})"?', str(details.get("ETag")))
    return ("md5", match[1], False) if match else None


class _Mismatch(DownloadError):
    pass


def _download_checked(url: str, details: dict[str, Any], file: Path, version: str) -> None:
    stated, found = _stated_checksum(details), []

    def check(partial: Path) -> None:
        if (size := partial.stat().st_size) != details["size"]:
            raise _Mismatch(f"{url} has {size} bytes, but is listed with {details['size']}")
        if stated:
            algorithm, wanted, is_sure = stated
            with partial.open("rb") as opened:
                found.append(hashlib.file_digest(opened, algorithm).hexdigest())
            if found[-1] != wanted and (is_sure or found[:-1] != found[-1:]):
                raise _Mismatch(f"{url} arrived with the checksum {found[-1]}, not {wanted}")

    try:
        download(url, file, version, check)
    except _Mismatch:
        download(url, file, version, check)


def fetch_audio(corpus: Corpus, store: Path) -> None:
    """Put copies in the place of the URLs in its audio tables. Those that fail are listed."""

    def fetch(url: str) -> tuple[str, str]:
        try:
            if not place_of(url, store).is_file():
                download(url, place_of(url, store))
        except DownloadError as error:
            return url, f"the download failed ({error})"
        return url, ""

    store = store.absolute()
    if faults := DiskTable(_fetch_all(fetch, DiskSet.of(filter(is_url, corpus.audio_files())))):
        corpus.move_audio(lambda one: str(place_of(one, store)) if is_url(one) else one, faults)
