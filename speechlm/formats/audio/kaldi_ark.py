"""Audio inside a Kaldi archive, as Kaldi's wav-copy, kaldiio and ESPnet write it.

Only the bytes of the embedded file are taken out. kaldiio's reader is not used for this,
because it unpickles whatever it finds at the offset.
"""

import os
from typing import IO

from speechlm.formats.audio import AudioError


def read_embedded_audio(file: IO[bytes], offset: int, size: int | None = None) -> bytes:
    """With a `size`, the bytes at the offset are a whole audio file of any format."""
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
