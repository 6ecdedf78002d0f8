"""Opening the archive that stage 9 writes."""

import atexit
import errno
import functools
import gzip
import shutil
import tarfile
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, cast

from speechlm.errors import UserError
from speechlm.formats.download import BAD_ARCHIVE, extract
from speechlm.storage import file_status


def unpacked(path: Path) -> Path:
    """For an archive, the temporary folder that holds its model/. Anything else as it is."""
    return _unpack(path, file_status(str(path.resolve()))) if path.is_file() else path


@functools.cache
def _unpack(archive: Path, _status: bytes) -> Path:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="speechlm-model-")))
        _extract_all(archive, folder)
        headers = [*folder.glob("model/config.json"), *folder.glob("*/model/config.json")]
        if len(headers) != 1:
            raise UserError(
                f"{archive} holds {len(headers)} model/ folders, not one. Give the archive that "
                "stage 9 writes, or unpack this one and give the model's folder."
            )
        atexit.register(stack.pop_all().close)  # Not sooner: tokenizers are read on first use.
    return headers[0].parents[1]


def _extract_all(archive: Path, folder: Path) -> None:
    with archive.open("rb") as file:
        try:
            if not tarfile.is_tarfile(file):
                raise UserError(
                    f"{archive} is no model archive, or is cut off. Give the .tar.gz that stage 9 "
                    "writes, or a model's folder: exp/<tag>/model."
                )
            with tarfile.open(fileobj=file) as tar:
                for member in tar:
                    if not (member.isfile() or member.isdir()):
                        raise ValueError(f"{member.name} is a link or a device")
                    # A small archive can claim any size, and would fill the disk before it failed.
                    if member.size > shutil.disk_usage(folder).free:
                        raise OSError(errno.ENOSPC, f"{member.name} takes {member.size} bytes")
                    extract(tar, member, folder)
                # gzip compares its checksum only at the very end, where tar does not read.
                while cast(IO[bytes], tar.fileobj).read(1 << 20):
                    pass
        except (*BAD_ARCHIVE, gzip.BadGzipFile, FileExistsError, IsADirectoryError) as error:
            raise UserError(
                f"{archive} cannot be unpacked ({error}), so it is damaged or stage 9 did not "
                "write it. Copy it again."
            ) from error
        except OSError as error:
            raise UserError(
                f"{archive} cannot be unpacked into {folder.parent} ({error}). If there is no "
                "room, name another folder in TMPDIR."
            ) from error
