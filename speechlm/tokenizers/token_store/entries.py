"""One utterance's (frames, streams) tokens as bytes: row by row, and then their CRC-32."""

import zlib
from io import BufferedIOBase
from typing import NamedTuple

import numpy as np

from speechlm.tokenizers.base import TokenSpace

_CRC_BYTES = 4
# By a byte's value, its two tokens. Looking them up is quicker than shifting.
_PAIRS = np.stack([np.arange(256) & 15, np.arange(256) >> 4], axis=1)


class TokenFormat(NamedTuple):
    streams: int
    codebook_size: int
    continuous: bool = False

    @classmethod
    def of(cls, space: TokenSpace) -> "TokenFormat":
        return cls(space.streams, space.codebook_size, space.continuous)

    @property
    def bits(self) -> int:
        """Of one token, or one float."""
        if self.continuous or self.codebook_size > 1 << 16:
            return 32
        return 4 if self.codebook_size <= 1 << 4 else 8 if self.codebook_size <= 1 << 8 else 16

    @property
    def dtype(self) -> str:
        return "<f4" if self.continuous else f"<u{max(self.bits // 8, 1)}"


def pack(tokens: np.ndarray, token_format: TokenFormat) -> bytes:
    cells = tokens.astype(token_format.dtype).ravel()
    if token_format.bits == 4:
        low, high = cells[::2], cells[1::2]
        low[: len(high)] |= high << 4
        cells = low
    content = cells.tobytes()
    return content + _crc(content)


def unpack(file: BufferedIOBase, frames: int, token_format: TokenFormat) -> np.ndarray | None:
    """int64, or float32 if the store is continuous. None if the bytes are damaged."""
    count, bits, start = frames * token_format.streams, token_format.bits, file.tell()
    size = (count * bits + 7) // 8
    if not 0 <= size <= file.seek(0, 2) - start:  # A damaged index can ask for any amount.
        return None
    file.seek(start)
    content = bytearray(size)
    file.readinto(content)
    if file.read(_CRC_BYTES) != _crc(content):
        return None
    cells = np.frombuffer(content, token_format.dtype)
    if bits == 4:
        cells = _PAIRS.take(cells, axis=0).ravel()[:count]
    cells = cells if token_format.continuous else cells.astype(np.int64, copy=False)
    return cells.reshape(frames, token_format.streams)


def _crc(content: bytes | bytearray) -> bytes:
    # Begun at 0, a stretch of zeros could pass for an empty entry.
    return zlib.crc32(content, 1).to_bytes(_CRC_BYTES, "little")
