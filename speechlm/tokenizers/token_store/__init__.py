"""One table's tokens: Kaldi archives in shards, with a memory-mapped index over them.

Each utterance is a Kaldi int32 vector that holds its (frames, streams) tokens row by row, or a
Kaldi float matrix if the store holds continuous features. Reading goes by the index and checks the
bytes that it finds, so no other kind of payload is ever loaded.
"""

import json
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from speechlm.errors import UserError
from speechlm.storage import locked, read_versioned, staged, staged_dir, write_json
from speechlm.tokenizers.token_store.array_file import array_file
from speechlm.tokenizers.token_store.checksums import write_checksums

FORMAT_VERSION = 2
HEADER = "tokens.json"
STORE_FILES = "ids.npy", "index.npy", HEADER
SHARD_FILES = "ids.npy", "index.npy", "tokens.ark"

_SCP_ROWS = 10_000
_INDEX = np.dtype([("shard", "<i4"), ("offset", "<i8"), ("frames", "<i4")])
# Kaldi writes each integer's size in bytes before it.
_ELEMENT = np.dtype([("size", "u1"), ("value", "<i4")])
_FEATURE: np.dtype = np.dtype("<f4")


class UnreadableTokens(UserError):
    """A fault of the run, which stops it."""


class TokenFormat(NamedTuple):
    streams: int
    codebook_size: int
    continuous: bool = False


def _entry_header(frames: int, streams: int, continuous: bool) -> bytes:
    if continuous:
        return b"\0BFM " + struct.pack("<bibi", 4, frames, 4, streams)
    # A damaged index can ask for more than a header holds.
    return b"\0B\4" + struct.pack("<i", size if 0 <= (size := frames * streams) < 1 << 31 else -1)


def _serialize(tokens: np.ndarray) -> bytes:
    if continuous := tokens.dtype.kind == "f":
        cells = tokens.astype(_FEATURE, copy=False)
    else:
        cells = np.empty(tokens.shape, _ELEMENT)
        cells["size"], cells["value"] = 4, tokens
    return _entry_header(len(tokens), tokens.shape[1], continuous) + cells.tobytes()


def shard_dir(directory: Path, shard: int) -> Path:
    return directory / "shards" / str(shard)


def encode_ids(ids: Iterable[str]) -> np.ndarray:
    return np.array([utterance.encode() for utterance in ids], dtype=np.bytes_)


@contextmanager
def shard_writer(directory: Path, shard: int) -> Iterator[Callable[[str, np.ndarray], None]]:
    """Yield a function that adds an utterance's tokens."""
    ids: list[str] = []
    index: list[tuple[int, int, int]] = []
    shortest: tuple[int, np.ndarray] | None = None  # kaldiio reads one token at a time.

    def add(utterance: str, tokens: np.ndarray) -> None:
        nonlocal shortest
        archive.write(utterance.encode() + b" ")
        ids.append(utterance)
        index.append((shard, archive.tell(), len(tokens)))
        if shortest is None or not len(shortest[1]) or 0 < len(tokens) < len(shortest[1]):
            shortest = archive.tell(), tokens
        archive.write(_serialize(tokens))

    with staged_dir(folder := shard_dir(directory, shard)) as partial:
        with (partial / "tokens.ark").open("wb") as archive:
            yield add
        if shortest:
            _read_back(partial / "tokens.ark", *shortest)
        np.save(partial / "ids.npy", encode_ids(ids))
        np.save(partial / "index.npy", np.array(index, _INDEX))
    write_checksums(folder, SHARD_FILES)


def _read_back(path: Path, offset: int, expected: np.ndarray) -> None:
    """Users open these archives with kaldiio, whose own writer is too slow for many streams."""
    # Unlike its `load_*`, these never unpickle.
    from kaldiio.matio import read_int32vector, read_matrix_or_vector

    if expected.dtype.kind == "f":
        read, expected = read_matrix_or_vector, expected.astype(np.float32)
    else:
        read, expected = read_int32vector, expected.ravel()
    with path.open("rb") as archive:
        archive.seek(offset)
        if not np.array_equal(read(archive), expected, equal_nan=True):
            raise UserError(f"{path} does not hold what was just written to it. Check the disk.")


def join_shards(directory: Path, shards: int, token_format: TokenFormat) -> None:
    """Write the index and tokens.scp over finished shards; the header marks the store complete."""
    folders = [shard_dir(directory, shard) for shard in range(shards)]
    width = max((read_index(folder)[0].itemsize for folder in folders), default=1)
    with (
        array_file(directory / "ids.npy", f"S{width}") as add_ids,
        array_file(directory / "index.npy", _INDEX) as add_index,
    ):
        for ids, index in map(read_index, folders):
            add_ids(ids)
            add_index(index)
    ids, index = read_index(directory)
    if (ids[:-1] > ids[1:]).any():  # The shards follow recordings.
        order = np.argsort(ids)
        ids, index = ids[order], index[order]
        np.save(directory / "ids.npy", ids)
        np.save(directory / "index.npy", index)
    _write_scp(directory, ids, index)
    header = {"streams": token_format.streams, "codebook_size": token_format.codebook_size}
    header |= {"utterances": len(ids), "shards": shards}
    header |= {"continuous": True} if token_format.continuous else {}
    write_json(directory / HEADER, {"format_version": FORMAT_VERSION, **header})
    write_checksums(directory, STORE_FILES)


def _scp_lines(directory: Path, ids: np.ndarray, index: np.ndarray) -> bytes:
    folder = bytes(directory.resolve())
    return b"".join(
        b"%s %s/shards/%d/tokens.ark:%d\n" % (key, folder, shard, offset)
        for key, (shard, offset, _) in zip(ids.tolist(), index.tolist(), strict=True)
    )


def _write_scp(directory: Path, ids: np.ndarray, index: np.ndarray) -> None:
    with staged(directory / "tokens.scp") as partial, partial.open("wb") as scp:
        for first in range(0, len(ids), _SCP_ROWS):
            rows = slice(first, first + _SCP_ROWS)
            scp.write(_scp_lines(directory, ids[rows], index[rows]))


def mend_scp(directory: Path) -> None:
    """tokens.scp holds absolute paths, so it is written again once the store has been moved."""
    ids, index = read_index(directory)
    last = _scp_lines(directory, ids[-1:], index[-1:])
    with suppress(FileNotFoundError), (directory / "tokens.scp").open("rb") as scp:
        scp.seek(max(0, scp.seek(0, os.SEEK_END) - len(last)))
        if scp.read() == last:
            return
    with locked(directory.parents[1] / ".lock"):
        _write_scp(directory, ids, index)


def read_index(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The ids of a store or a shard, and where each one's tokens lie."""
    # NumPy parses the header of an array as Python.
    with suppress(OSError, ValueError, EOFError, SyntaxError, TokenError, TypeError):
        ids, index = (np.load(folder / name, mmap_mode="r") for name in ("ids.npy", "index.npy"))
        if (ids.dtype.kind, index.dtype, ids.shape) == ("S", _INDEX, (len(index),)):
            return np.asarray(ids), np.asarray(index)
    raise _unreadable(f"the index in {folder} is missing or damaged")


def read_entry(path: str, offset: int, frames: int, token_format: TokenFormat) -> np.ndarray:
    """(frames, streams) tokens: int64, or float32 if the store is continuous."""
    streams, codebook_size, continuous = token_format
    header = _entry_header(frames, streams, continuous)
    try:
        with open(path, "rb") as archive:
            archive.seek(offset)
            if whole := archive.read(len(header)) == header:
                cells = np.empty((frames, streams), _FEATURE if continuous else _ELEMENT)
                whole = archive.readinto(cells.ravel().view("u1").data) == cells.nbytes
    except OSError as error:
        raise _unreadable(f"{path} cannot be read ({error.strerror})") from None
    if whole and continuous and np.isfinite(cells).all():
        return cells
    if whole and not continuous:
        tokens = cells["value"].astype(np.int64)
        if ((tokens >= 0) & (tokens < codebook_size) & (cells["size"] == 4)).all():
            return tokens
    # A failing disk changes no time, and stage 4 reads only what has been touched.
    for name in path, Path(path).parents[2] / "index.npy":
        with suppress(OSError):
            os.utime(name)
    raise _unreadable(f"{path} is damaged at byte {offset}")


def _unreadable(fault: str) -> UnreadableTokens:
    return UnreadableTokens(f"{fault}. Run again from stage 4, which makes it anew: --stage 4")


class TokenStore:
    def __init__(self, directory: Path) -> None:
        self.directory, path = directory, directory / HEADER
        try:
            self.header = header = json.loads(path.read_bytes())
            if header["format_version"] > FORMAT_VERSION:
                read_versioned(path, FORMAT_VERSION)  # It stops.
            self.token_format = TokenFormat(
                header["streams"], header["codebook_size"], header.get("continuous", False)
            )
        except (ValueError, KeyError, TypeError):
            raise _unreadable(f"{path} is damaged") from None
        self.streams, self.codebook_size, self.continuous = self.token_format
        self.ids, self.index = read_index(directory)
        self.frames = self.index["frames"]

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The row of each id from `encode_ids`, or -1."""
        if len(self.ids) == 0 or len(ids) == 0:
            return np.full(len(ids), -1)
        # With wider ids NumPy would copy all of ours to widen them.
        keys = ids.astype(self.ids.dtype, copy=False)
        first = int(np.searchsorted(self.ids, keys[:1])[0])
        run = self.ids[first : first + len(ids)]
        if run.dtype == ids.dtype and run.tobytes() == ids.tobytes():  # Most tables share ids.
            return np.arange(first, first + len(ids))
        rows = np.searchsorted(self.ids, keys).clip(max=len(self.ids) - 1)
        return np.where(self.ids[rows] == ids, rows, -1)

    def read(self, row: int) -> np.ndarray:
        """(frames, streams) tokens: int64, or float32 if the store is continuous."""
        shard, offset, frames = self.index[row].item()
        path = f"{self.directory}/shards/{shard}/tokens.ark"
        return read_entry(path, offset, frames, self.token_format)
