"""One table's tokens: Kaldi archives in shards, with a memory-mapped index over them.

Each utterance is a Kaldi int32 vector that holds its (frames, streams) tokens row by row, or a
Kaldi float matrix if the store holds continuous features. Reading goes by the index and checks the
bytes that it finds, so no other kind of payload is ever loaded.
"""

import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from speechlm.errors import UserError
from speechlm.formats.array_file import array_file
from speechlm.formats.tables import REJECTED_FILE, Rejection, read_rejections, write_rejections
from speechlm.storage import read_versioned, staged, staged_dir, write_json

FORMAT_VERSION = 2
HEADER = "tokens.json"

_INDEX = np.dtype([("shard", "<i4"), ("offset", "<i8"), ("frames", "<i4")])
# Kaldi writes each integer's size in bytes before it.
_ELEMENT = np.dtype([("size", "u1"), ("value", "<i4")])
_FEATURE: np.dtype = np.dtype("<f4")


class UnreadableTokens(UserError):
    pass


def _vector_header(count: int) -> bytes:
    return b"\0B\4" + struct.pack("<i", count)


def _matrix_header(rows: int, columns: int) -> bytes:
    return b"\0BFM " + struct.pack("<bibi", 4, rows, 4, columns)


def _is_continuous(tokens: np.ndarray) -> bool:
    return tokens.dtype.kind == "f"


def _serialize(tokens: np.ndarray) -> bytes:
    if _is_continuous(tokens):
        return _matrix_header(*tokens.shape) + tokens.astype(_FEATURE, copy=False).tobytes()
    elements = np.empty(tokens.size, _ELEMENT)
    elements["size"], elements["value"] = 4, tokens.ravel()
    return _vector_header(tokens.size) + elements.tobytes()


def shard_dir(directory: Path, shard: int) -> Path:
    return directory / "shards" / str(shard)


def encode_ids(ids: Iterable[str]) -> np.ndarray:
    return np.array([utterance.encode() for utterance in ids], dtype=np.bytes_)


def write_shard(
    directory: Path, shard: int, items: Iterable[tuple[str, np.ndarray] | Rejection]
) -> None:
    """Items come sorted by id, within a shard and from one shard to the next."""
    ids, index, rejected = [], [], []
    shortest: tuple[int, np.ndarray] | None = None  # kaldiio reads one token at a time.
    with staged_dir(shard_dir(directory, shard)) as partial:
        with (partial / "tokens.ark").open("wb") as archive:
            for item in items:
                if isinstance(item, Rejection):
                    rejected.append(item)
                    continue
                utterance, tokens = item
                archive.write(utterance.encode() + b" ")
                ids.append(utterance)
                index.append((shard, archive.tell(), len(tokens)))
                if shortest is None or not len(shortest[1]) or 0 < len(tokens) < len(shortest[1]):
                    shortest = archive.tell(), tokens
                archive.write(_serialize(tokens))
        if shortest:
            _read_back(partial / "tokens.ark", *shortest)
        np.save(partial / "ids.npy", encode_ids(ids))
        np.save(partial / "index.npy", np.array(index, _INDEX))
        write_rejections(partial / REJECTED_FILE, rejected)


def _read_back(path: Path, offset: int, expected: np.ndarray) -> None:
    """Users open these archives with kaldiio, whose own writer is too slow for many streams."""
    # Unlike its `load_*`, these never unpickle.
    from kaldiio.matio import read_int32vector, read_matrix_or_vector

    if _is_continuous(expected):
        read, expected = read_matrix_or_vector, expected.astype(np.float32)
    else:
        read, expected = read_int32vector, expected.ravel()
    with path.open("rb") as archive:
        archive.seek(offset)
        if not np.array_equal(read(archive), expected, equal_nan=True):
            raise UserError(f"{path} does not hold what was just written to it. Check the disk.")


def join_shards(
    directory: Path, shards: int, streams: int, codebook_size: int, continuous: bool = False
) -> None:
    """Write the index and tokens.scp over finished shards; the header marks the store complete."""
    folders = [shard_dir(directory, shard) for shard in range(shards)]
    width = max((np.load(folder / "ids.npy").itemsize for folder in folders), default=1)
    utterances = 0
    with (
        array_file(directory / "ids.npy", f"S{width}") as add_ids,
        array_file(directory / "index.npy", _INDEX) as add_index,
        staged(directory / "tokens.scp") as partial,
        partial.open("wb") as scp,
    ):
        for folder in folders:
            ids, index = np.load(folder / "ids.npy"), np.load(folder / "index.npy")
            add_ids(ids)
            add_index(index)
            utterances += len(ids)
            archive = bytes(folder.absolute() / "tokens.ark")
            entries = zip(ids.tolist(), index["offset"].tolist(), strict=True)
            scp.writelines(b"%s %s:%d\n" % (key, archive, offset) for key, offset in entries)
    rejected = (item for folder in folders for item in read_rejections(folder / REJECTED_FILE))
    write_rejections(directory / REJECTED_FILE, rejected)
    header = {"streams": streams, "codebook_size": codebook_size, "utterances": utterances}
    header |= {"continuous": True} if continuous else {}
    write_json(directory / HEADER, {"format_version": FORMAT_VERSION, **header})


def _same_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    return first.dtype == second.dtype and first.tobytes() == second.tobytes()


class TokenStore:
    def __init__(self, directory: Path) -> None:
        header = read_versioned(directory / HEADER, FORMAT_VERSION)
        self.directory = directory
        self.streams: int = header["streams"]
        self.codebook_size: int = header["codebook_size"]
        self.continuous: bool = header.get("continuous", False)
        self.ids = np.asarray(np.load(directory / "ids.npy", mmap_mode="r"))
        self._index = np.asarray(np.load(directory / "index.npy", mmap_mode="r"))
        self.frames = self._index["frames"]

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The row of each id from `encode_ids`, or -1."""
        if len(self.ids) == 0 or len(ids) == 0:
            return np.full(len(ids), -1)
        # With wider ids NumPy would copy all of ours to widen them.
        keys = ids.astype(self.ids.dtype, copy=False)
        first = int(np.searchsorted(self.ids, keys[:1])[0])
        if _same_bytes(self.ids[first : first + len(ids)], ids):  # Most tables share their ids.
            return np.arange(first, first + len(ids))
        rows = np.searchsorted(self.ids, keys).clip(max=len(self.ids) - 1)
        return np.where(self.ids[rows] == ids, rows, -1)

    def read(self, row: int) -> np.ndarray:
        """(frames, streams) tokens: int64, or float32 if the store is continuous."""
        shard, offset, frames = self._index[row].item()
        if self.continuous:
            header, dtype = _matrix_header(frames, self.streams), _FEATURE
        else:
            header, dtype = _vector_header(frames * self.streams), _ELEMENT
        cells = np.empty((frames, self.streams), dtype)
        path = f"{self.directory}/shards/{shard}/tokens.ark"
        try:
            with open(path, "rb") as archive:
                archive.seek(offset)
                whole = archive.read(len(header)) == header
                whole = whole and archive.readinto(cells.ravel().view("u1").data) == cells.nbytes
        except OSError as error:
            raise UnreadableTokens(f"{path}: {error.strerror}") from None
        if whole and self.continuous:
            if np.isfinite(cells).all():
                return cells
        elif whole:
            tokens = cells["value"].astype(np.int64)
            if ((tokens >= 0) & (tokens < self.codebook_size) & (cells["size"] == 4)).all():
                return tokens
        raise UnreadableTokens(f"{path} is damaged at byte {offset}")
