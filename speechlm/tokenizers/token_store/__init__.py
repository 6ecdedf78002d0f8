"""One table's tokens: packed in shards, with a memory-mapped index over them."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tokenize import TokenError

import numpy as np

from speechlm.errors import UserError
from speechlm.storage import read_versioned, staged_dir, write_json
from speechlm.tokenizers.token_store.array_file import array_file
from speechlm.tokenizers.token_store.checksums import write_checksums
from speechlm.tokenizers.token_store.entries import TokenFormat, pack, unpack
from speechlm.tokenizers.token_store.kaldi import ARCHIVE, read_object

FORMAT_VERSION = 3
HEADER = "tokens.json"
STORE_FILES = "ids.npy", "index.npy", HEADER
TOKENS = "tokens.bin"

_INDEX = np.dtype([("shard", "<i4"), ("offset", "<i8"), ("frames", "<i4")])


class UnreadableTokens(UserError):
    """A fault of the run, which stops it."""


def shard_dir(directory: Path, shard: int) -> Path:
    return directory / "shards" / str(shard)


def encode_ids(ids: Iterable[str]) -> np.ndarray:
    return np.array([utterance.encode() for utterance in ids], dtype=np.bytes_)


def tokens_file(folder: Path) -> Path:
    """Of a shard. One from before version 3 has a Kaldi archive, and may lie among later ones."""
    return folder / (ARCHIVE if (folder / ARCHIVE).exists() else TOKENS)


def shard_files(folder: Path) -> tuple[str, ...]:
    return "ids.npy", "index.npy", tokens_file(folder).name


@contextmanager
def shard_writer(
    directory: Path, shard: int, token_format: TokenFormat
) -> Iterator[Callable[[str, np.ndarray], None]]:
    """Yield a function that adds an utterance's tokens. They may come in any order."""
    ids: list[str] = []
    index: list[tuple[int, int, int]] = []

    def add(utterance: str, tokens: np.ndarray) -> None:
        ids.append(utterance)
        index.append((shard, file.tell(), len(tokens)))
        file.write(pack(tokens, token_format))

    with staged_dir(folder := shard_dir(directory, shard)) as partial:
        with (partial / TOKENS).open("wb") as file:
            yield add
        np.save(partial / "ids.npy", encode_ids(ids))
        np.save(partial / "index.npy", np.array(index, _INDEX))
    write_checksums(folder, shard_files(folder))


def join_shards(directory: Path, shards: int, token_format: TokenFormat) -> None:
    """Write the index over finished shards; the header marks the store complete."""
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
    if (ids[:-1] > ids[1:]).any():  # Shards follow the order in which the audio lies.
        order = np.argsort(ids)
        ids, index = ids[order], index[order]
        np.save(directory / "ids.npy", ids)
        np.save(directory / "index.npy", index)
    header = {"streams": token_format.streams, "codebook_size": token_format.codebook_size}
    header |= {"utterances": len(ids), "shards": shards}
    header |= {"continuous": True} if token_format.continuous else {}
    write_json(directory / HEADER, {"format_version": FORMAT_VERSION, **header})
    write_checksums(directory, STORE_FILES)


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
    read = read_object if path.endswith(ARCHIVE) else unpack
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            if (tokens := read(file, frames, token_format)) is not None:
                return tokens
    except OSError as error:
        raise _unreadable(f"{path} cannot be read ({error.strerror})") from None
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
        self._paths: dict[int, str] = {}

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
        if shard not in self._paths:
            self._paths[shard] = str(tokens_file(shard_dir(self.directory, shard)))
        return read_entry(self._paths[shard], offset, frames, self.token_format)
