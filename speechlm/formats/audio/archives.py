"""Opening an audio file that lies by itself, in an archive or in a shard. Nothing is run."""

import io
import os
from typing import IO

from speechlm.formats.audio.decoding import open_bytes
from speechlm.formats.audio.locations import AudioError, place_in_shard, split_archive
from speechlm.formats.audio.shards import read_from_shard


def open_stored(location: str) -> IO[bytes]:
    if place := place_in_shard(location):
        return io.BytesIO(read_from_shard(*place))
    path, offset, size = split_archive(location)
    if offset is None or os.path.exists(location):
        return open_bytes(location)
    with open_bytes(path) as archive:
        return io.BytesIO(_embedded_audio(archive, offset, size))


def _embedded_audio(file: IO[bytes], offset: int, size: int | None) -> bytes:
    """A file in a Kaldi archive; or, with a `size`, in any archive.

    kaldiio's reader is not used, because it unpickles whatever it finds at the offset.
    """
    length = file.seek(0, os.SEEK_END)
    file.seek(min(offset, length))
    head = file.read(16)
    if size is not None:
        start = offset
    elif head.startswith(b"RIFF"):
        start, size = offset, 8 + int.from_bytes(head[4:8], "little")
    elif head.startswith(b"AUDIO") and len(head) == 16:
        width = head[5]
        start, size = offset + 6 + width, int.from_bytes(head[6 : 6 + width], "little")
    else:
        raise AudioError(
            f"the archive holds no audio at that offset ({file.name}:{offset}; "
            "features, NumPy arrays and pickles are not read)"
        )
    if start + size > length:
        raise AudioError(f"the archive is cut off ({file.name}:{offset})")
    file.seek(start)
    return file.read(size)
