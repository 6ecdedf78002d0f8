"""Fetching a corpus: download an archive, check it, and unpack it once."""

import hashlib
import logging
import lzma
import tarfile
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

from speechlm.errors import UserError, reworded
from speechlm.formats.transfer import download
from speechlm.storage import locked, staged_dir

logger = logging.getLogger(__name__)

BAD_ARCHIVE = tarfile.TarError, ValueError, EOFError, zlib.error, lzma.LZMAError
_AR_MAGIC = b"!<arch>\n"


class Archive(NamedTuple):
    url: str
    checksum: str
    """`ALGORITHM:HEX`, such as `sha256:be1a...`."""
    checked_files: str | None = None
    """A glob. If given, the checksum is `files_digest` of these unpacked files.

    That is for archives made on request, like GitHub's, whose bytes are not promised to last.
    """


def fetch(archive: Archive, store: Path) -> Path:
    """The folder in `store` with the archive's contents. It exists only once they are checked.

    An archive already in `store` under its own name is used instead of a download.
    """
    file = store / archive.url.rpartition("/")[2]
    folder = store / file.name.partition(".tar")[0]
    if folder.is_dir():
        return folder
    with locked(store / f".{file.name}.lock"):
        if folder.is_dir():
            return folder
        if not file.exists():
            logger.info(f"Downloading {archive.url} to {store}")
            remedy = (
                ". Run the same command to try again, or fetch it another way and save it as "
                f"{file}, or give an unpacked copy with --corpus."
            )
            with reworded(after=remedy):
                # An archive that is made on request may differ from one run to the next.
                download(archive.url, file, "" if archive.checked_files else archive.checksum)
        algorithm = archive.checksum.partition(":")[0]
        if archive.checked_files is None:
            with file.open("rb") as opened:
                _check(archive, file, hashlib.file_digest(opened, algorithm).hexdigest())
        with staged_dir(folder) as partial:
            unpack(file, partial)
            if archive.checked_files is not None:
                _check(archive, file, files_digest(partial, archive.checked_files, algorithm))
    return folder


def files_digest(folder: Path, pattern: str, algorithm: str) -> str:
    """The digest of what `sha256sum` and its like print for these files, by their bare names."""
    listing = "".join(
        f"{hashlib.new(algorithm, path.read_bytes()).hexdigest()}  {path.name}\n"
        for path in sorted(folder.glob(pattern))
    )
    return hashlib.new(algorithm, listing.encode()).hexdigest()


def _check(archive: Archive, file: Path, found: str) -> None:
    if found != archive.checksum.partition(":")[2]:
        raise UserError(
            f"{file} has the checksum {found}, not {archive.checksum}, so it is damaged or is "
            "another release. Delete it to download it again, or give your own copy with --corpus."
        )


def unpack(file: Path, folder: Path) -> None:
    """Unpack the plain files of a tar archive or a Debian package; links are left out."""
    logger.info(f"Unpacking {file}")
    try:
        with file.open("rb") as opened:
            if opened.read(len(_AR_MAGIC)) == _AR_MAGIC:
                _seek_package_data(opened)
            else:
                opened.seek(0)
            with tarfile.open(fileobj=opened, mode="r|*") as tar:
                for member in tar:
                    extract(tar, member, folder)
    except BAD_ARCHIVE as error:
        raise UserError(
            f"{file} cannot be unpacked ({error}). Delete it and download it again, or unpack it "
            "yourself and give the folder with --corpus."
        ) from error


def extract(tar: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> None:
    """Write a member if it is a plain file. No link is ever made, so none can lead outside."""
    target = folder / member.name
    if not target.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"{member.name} would lie outside the archive's folder")
    if member.isfile():
        target = target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        tar.makefile(member, target)


def _seek_package_data(package: BinaryIO) -> None:
    """A .deb is an ar archive: 60-byte headers, each followed by a member padded to even size."""
    while not (header := package.read(60)).startswith(b"data.tar"):
        if len(header) < 60 or (size := int(header[48:58])) < 0:
            raise ValueError("the package holds no data.tar")
        package.seek(size + size % 2, 1)
