"""What libsndfile passes over in silence: files that are cut off, joined, or longer than stated."""

import os
import re
from typing import IO

# A program that writes to a pipe cannot go back to fill in the length. ffmpeg leaves
# 0xFFFFFFFF there, sox and arecord about 2**31, and others 0.
_PLACEHOLDER_FROM = 0x7FFF0000
# Some writers count the header into the length of the data.
_SLACK_BYTES = 64
_PADDING_BYTES = 1024
_LONGEST_OGG_PAGE = 65307
_LONGEST_MP3_FRAME = 1442
_SCAN_BYTES = 1 << 20

# How a file begins. Each is too long to turn up among samples by chance.
_SIGNATURES = {
    "wav": rb"RIFF....WAVE",
    "rf64": rb"RF64....WAVE",
    "w64": rb"riff\x2e\x91\xcf\x11",
    "au": rb"\.snd\0\0\0",
    "aiff": rb"FORM....AIF[FC]",
    "caf": rb"caff\0\x01\0\0desc",
    "sphere": rb"NIST_1A\n",
    "flac": rb"fLaC[\0\x80]\0\0\x22",
    "ogg": rb"OggS\0\x02\0{8}",
    "xing": rb"\xff[\xe2-\xfb].{2,4}\0{7,32}(?:Xing|Info)\0\0\0",
    "mp4": rb"\0\0\0.ftyp",
    "matroska": rb"\x1aE\xdf\xa3.{1,8}B\x86",
    "asf": rb"0&\xb2u\x8ef\xcf\x11",
    "voc": rb"Creative Voice File\x1a",
    "amr": rb"#!AMR(?:-WB)?\n",
}
_PATTERNS = {kind: re.compile(pattern, re.DOTALL) for kind, pattern in _SIGNATURES.items()}
# The search is several times faster without the two that begin with a common byte.
_ANY_FILE = re.compile(
    b"|".join(pattern for kind, pattern in _SIGNATURES.items() if kind not in ("mp4", "xing")),
    re.DOTALL,
)
_TAG = re.compile(rb"\0?(ID3[\x02-\x04]|TAG|APETAGEX|LYRICSBEGIN|....\xf3\xac\xd3\x11)", re.DOTALL)


def _read(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


class Header:
    """Of the file that begins at `start`; others may follow it."""

    def __init__(self, file: IO[bytes], start: int = 0) -> None:
        self._file, self.size = file, file.seek(0, os.SEEK_END)
        while re.match(rb"ID3[\x02-\x04]", head := _read(file, start, 1024)):
            start += 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1]))
        self._start, self.head = start, head
        self.kind = next((kind for kind, p in _PATTERNS.items() if p.match(head)), None)
        if re.match(rb"\xff[\xf0\xf1\xf8\xf9]", head):
            self.kind = "aac"
        self._body = start + 8
        self.end: int | None = None
        """Where the samples are stated to end."""
        self.is_unfinished = False
        """Whether it is a WAV header whose length was never filled in."""
        self._parse()

    def _parse(self) -> None:
        file, start, head = self._file, self._start, self.head
        if self.kind == "wav":
            self._parse_wav()
        elif self.kind == "caf":
            self._parse_caf()
        elif self.kind == "w64" and head[22:24] == b"\0\0":  # Or else it is a placeholder.
            self.end = start + int.from_bytes(head[16:22], "little")
        elif self.kind == "aiff" and (size := int.from_bytes(head[4:8])) < _PLACEHOLDER_FROM:
            self.end = start + size
        elif self.kind == "sphere" and b"sample_count" in head and b"shorten" not in head:
            size = 1
            for field in (b"sample_count", b"channel_count", b"sample_n_bytes"):
                match = re.search(field + rb" -\w+ (\d+)", head)
                size *= int(match[1]) if match else 1
            self.end = start + 1024 + size
        elif self.kind == "matroska" and (
            segment := re.search(rb"\x18S\x80g\x01(\0.{6})", head, re.DOTALL)
        ):  # A live recording's size is all ones.
            self.end = start + segment.end() + int.from_bytes(segment[1])
        elif self.kind == "asf":  # Its header and then its data each state their size.
            self._body = min(start + max(int.from_bytes(head[16:24], "little"), 8), self.size)
            self.end = self._body + int.from_bytes(_read(file, self._body + 16, 8), "little")
        elif self.kind == "flac":  # Its metadata may hold the header of the WAV that it came from.
            self._body, block = start + 4, b"\0"
            while block and block[0] < 0x80:
                block = _read(file, self._body, 4)
                self._body += 4 + int.from_bytes(block[1:])
        elif self.kind == "xing":  # It may well count other files that were joined before it.
            stated = re.search(rb"(?:Xing|Info)\0\0\0[\3\7\x0b\x0f]....(....)", head, re.DOTALL)
            size = int.from_bytes(stated[1]) if stated else 0
            self._body = start + max(size - _LONGEST_MP3_FRAME, _LONGEST_MP3_FRAME)
        elif self.kind == "ogg":  # Each of its streams has a first page.
            while _PATTERNS["ogg"].match(page := _read(file, start, 282)) and len(page) > 26:
                self._body = start = start + _page_size(page)

    def _parse_wav(self) -> None:
        offset = self._start + 12
        for _ in range(100):
            chunk = _read(self._file, offset, 8)
            offset, size = offset + 8, int.from_bytes(chunk[4:], "little")
            if chunk[:4] == b"data":
                # If the file's own size was filled in, what follows empty data is other chunks.
                whole = self._start + 8 + int.from_bytes(self.head[4:8], "little") == self.size
                self._body, self.is_unfinished = offset, size == 0 and not whole
                is_open = size >= _PLACEHOLDER_FROM and offset + size > self.size
                self.end = None if is_open or self.is_unfinished else offset + size
                return
            offset += size + size % 2

    def _parse_caf(self) -> None:
        """The table of its packets may follow the samples. An open length is negative."""
        offset = self._start + 8
        for _ in range(100):
            chunk = _read(self._file, min(offset, self.size), 12)
            if not (stated := re.match(rb"[a-z]{4}(\0.{7})", chunk, re.DOTALL)):
                return
            offset += 12 + int.from_bytes(stated[1])
            if chunk[:4] in (b"data", b"pakt"):
                self.end = offset

    def next_file(self) -> int:
        """Where another file begins, as `cat a b` leaves it; or else the size."""
        if self.kind in ("mp4", "matroska", "asf"):  # Their tracks may hold the other signatures.
            patterns = [_PATTERNS[self.kind]]
        else:
            patterns = [_ANY_FILE, _PATTERNS["xing"], _PATTERNS["mp4"]]
        first = max(self._body, (self.end or 0) - _SLACK_BYTES)
        for offset in range(first, self.size, _SCAN_BYTES):
            data = _read(self._file, offset, _SCAN_BYTES + 64)
            if found := [match.start() for p in patterns if (match := p.search(data))]:
                return offset + min(found)
        return self.size

    def is_cut_off(self) -> bool:
        if self.kind == "ogg":
            tail = _read(self._file, max(0, self.size - _LONGEST_OGG_PAGE), _LONGEST_OGG_PAGE)
            page = b"OggS\0" + tail.rpartition(b"OggS\0")[2]
            return len(page) < 27 or len(page) < _page_size(page)
        return (self.end or 0) > self.size + _SLACK_BYTES

    def has_samples_from(self, offset: int) -> bool:
        """Whether the rest of the file is more than chunks of metadata, tags and padding."""
        while self.size - offset > _PADDING_BYTES:
            data = _read(self._file, offset, 16)
            if _TAG.match(data):
                return False
            chunk = re.match(rb"\0?[A-Za-z_][\w ]{3}(....)", data, re.DOTALL)
            if chunk and self.kind == "caf":
                return False
            size = (
                int.from_bytes(chunk[1], "big" if self.kind == "aiff" else "little") if chunk else 0
            )
            if not chunk or offset + size > self.size:
                blocks = range(offset, self.size, _SCAN_BYTES)
                return any(_read(self._file, at, _SCAN_BYTES).strip(b"\0") for at in blocks)
            offset += chunk.end() + size
        return False


def _page_size(page: bytes) -> int:
    return 27 + page[26] + sum(page[27 : 27 + page[26]])
