"""Tokens in Kaldi archives: for other programs, and in stores before version 3.

An utterance is an int32 vector that holds its tokens row by row, or a float matrix of features.
"""

import struct
from collections.abc import Iterable
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from speechlm.errors import UserError
from speechlm.storage import staged
from speechlm.tokenizers.token_store.entries import TokenFormat

ARCHIVE, INDEX = "tokens.ark", "tokens.scp"
# Kaldi writes each integer's size in bytes before it.
_ELEMENT = np.dtype([("size", "u1"), ("value", "<i4")])
_FEATURE: np.dtype = np.dtype("<f4")


def _header(frames: int, streams: int, continuous: bool) -> bytes:
    if continuous:
        return b"\0BFM " + struct.pack("<bibi", 4, frames, 4, streams)
    # A damaged index can ask for more than a header holds.
    return b"\0B\4" + struct.pack("<i", size if 0 <= (size := frames * streams) < 1 << 31 else -1)


def read_object(file: BufferedIOBase, frames: int, token_format: TokenFormat) -> np.ndarray | None:
    """None if it is anything else than these tokens. kaldiio would unpickle what it finds."""
    streams, codebook_size, continuous = token_format
    header = _header(frames, streams, continuous)
    if file.read(len(header)) != header:
        return None
    cells = np.empty((frames, streams), _FEATURE if continuous else _ELEMENT)
    if file.readinto(cells.ravel().view("u1").data) != cells.nbytes:
        return None
    if continuous:
        return cells if np.isfinite(cells).all() else None
    tokens = cells["value"].astype(np.int64)
    is_sound = ((tokens >= 0) & (tokens < codebook_size) & (cells["size"] == 4)).all()
    return tokens if is_sound else None


def _serialize(tokens: np.ndarray) -> bytes:
    if continuous := tokens.dtype.kind == "f":
        cells = tokens.astype(_FEATURE, copy=False)
    else:
        cells = np.empty(tokens.shape, _ELEMENT)
        cells["size"], cells["value"] = 4, tokens
    return _header(len(tokens), tokens.shape[1], continuous) + cells.tobytes()


def write_archive(folder: Path, entries: Iterable[tuple[bytes, np.ndarray]]) -> None:
    """Write tokens.ark and tokens.scp. kaldiio's own writer is too slow for many streams."""
    name = bytes(folder.resolve() / ARCHIVE)
    with staged(folder / INDEX) as scp_path, staged(folder / ARCHIVE) as path:
        last = None
        with scp_path.open("wb") as scp, path.open("wb") as archive:
            for key, tokens in entries:
                archive.write(key + b" ")
                last = archive.tell(), tokens
                scp.write(b"%s %s:%d\n" % (key, name, archive.tell()))
                archive.write(_serialize(tokens))
        if last:
            _read_back(path, *last)


def _read_back(path: Path, offset: int, expected: np.ndarray) -> None:
    # Unlike its `load_*`, these never unpickle.
    from kaldiio.matio import read_int32vector, read_matrix_or_vector

    read = read_matrix_or_vector if expected.dtype.kind == "f" else read_int32vector
    with path.open("rb") as archive:
        archive.seek(offset)
        if not np.array_equal(read(archive).ravel(), expected.ravel()):
            raise UserError(f"{path} does not hold what was just written to it. Check the disk.")
