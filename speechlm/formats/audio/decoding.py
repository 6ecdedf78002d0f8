"""Turning an open file into blocks of samples, or into the reason why it has none."""

import errno
import io
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, TYPE_CHECKING, cast

import numpy as np
import soundfile

from speechlm.formats.audio.headers import Header
from speechlm.formats.audio.locations import AudioError

if TYPE_CHECKING:
    from speechlm.formats.audio.ffmpeg import Demuxer

MAX_RECORDING_SECONDS = 48 * 3600
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1_000, 768_000
MAX_AMPLITUDE = 32
"""Lossy codecs, mixtures and float recorders go beyond full scale, but not by 30 dB."""

_BLOCK_VALUES = 1 << 20
_UNKNOWN_FRAMES_FROM = 1 << 62
_MP3_PADDING_FRAMES = 3 * 1152
_FOR_FFMPEG = "mp4", "matroska", "aac", "asf", "amr", "voc"
_FLOAT_GUID = bytes.fromhex("0300000000001000800000aa00389b71")
_COMPRESSED = {"MP3": "mp3", "OGG": "ogg", "FLAC": "flac"}
# How libsndfile logs a length that it had to shorten, where `Header` knows none.
_SHORTENED = re.compile(r"^ *(?:Riff size|Data Size|data) +: (\d+) \(should be (\d+)", re.M)


def check_range(samples: np.ndarray, location: str) -> np.ndarray:
    peak = max(samples.max(initial=0), -samples.min(initial=0))
    if not np.isfinite(peak):
        raise AudioError(f"the audio holds NaN or infinite samples ({location})")
    if peak > MAX_AMPLITUDE:
        raise AudioError(
            f"the samples are out of range ({location}: one is {peak:g}, where full scale is 1; "
            "if they are at the scale of 16-bit integers, divide them by 32768)"
        )
    return samples


class _Stream(soundfile.SoundFile):
    # soundfile otherwise seeks after every read, which garbles MP3 and fails on streamed FLAC.
    def seekable(self) -> bool:
        return False

    def flush(self) -> None:
        """soundfile calls it on closing, which would sync a file that was only read."""


class Recording:
    """An open recording. Samples are float32, (frames, channels).

    libsndfile decodes all that it reads rightly, and FFmpeg the rest. Their samples of a lossy
    file differ a little, and stored tokens are named by a hash of the samples.
    """

    def __init__(self, location: str, file: IO[bytes], stack: ExitStack) -> None:
        self.location, self._file, self._stack = location, file, stack
        self._header = header = Header(file)
        if header.size == 0:
            raise AudioError(f"the audio file is empty ({location})")
        self.seekable_frames = 0
        """So many from the start can be read without decoding those before them."""
        try:
            sound = self._open(file, header, stack)
        except AudioError:
            if (end := header.next_file()) == header.size:
                raise
            # libsndfile refuses some files for what is joined to them.
            file = stack.enter_context(_copy(file, 0, end))
            sound = self._open(file, header := Header(file), stack)
        self._unread = sound if file is self._file else None
        self._position = file.tell()
        if sound is None:
            self.rate, self.channels = self._demuxer(file, header.kind).rate_and_channels()
        else:
            self.rate, self.channels = sound.samplerate, sound.channels
            # Without a stated end, libsndfile would read on into a file that was joined to it.
            is_bounded = header.kind != "wav" or header.end is not None
            if header.kind == "sphere":
                is_bounded = header.size - (header.end or 0) < 1024
            if (
                self._unread is not None
                and is_bounded
                and _is_lossless(sound)
                and sound.frames < _UNKNOWN_FRAMES_FROM
            ):
                self.seekable_frames = sound.frames
        if not MIN_SAMPLE_RATE <= self.rate <= MAX_SAMPLE_RATE:
            raise AudioError(
                f"the sample rate is outside the limits ({location}: {self.rate} Hz; "
                f"{MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} are read)"
            )

    def read(self, first: int, last: int) -> Iterator[np.ndarray]:
        """Frames `first` to `last`, which lie within `seekable_frames`."""
        sound = self._rewound(self._stack)
        assert sound is not None
        if first:  # In FLAC even a seek to the start decodes a block.
            sound.seek(first)
        for block in _read(sound, last - first):
            first += len(block)
            yield check_range(block, self.location)
        if first < last:
            raise self._cut_off()

    def blocks(self) -> Iterator[np.ndarray]:
        """Decode from start to end, in bounded memory. Joined files come one after the other."""
        done = start = 0
        while start < self._header.size:
            end = (Header(self._file, start) if start else self._header).next_file()
            with ExitStack() as stack:
                if end - start == self._header.size:
                    file, header, sound = self._file, self._header, self._rewound(stack)
                else:
                    file = stack.enter_context(_copy(self._file, start, end))
                    sound = self._open(file, header := Header(file), stack)
                for block in self._decode(file, header, sound):
                    done += len(block)
                    if done > MAX_RECORDING_SECONDS * self.rate:
                        raise AudioError(
                            f"the recording is longer than the limit ({self.location}; "
                            f"{MAX_RECORDING_SECONDS // 3600} hours)"
                        )
                    yield check_range(block, self.location)
            start = end
        if done == 0:
            raise self._no_samples()

    def _decode(
        self, file: IO[bytes], header: Header, sound: _Stream | None
    ) -> Iterator[np.ndarray]:
        if sound is None:
            yield from self._demuxer(file, header.kind).blocks(self.rate, self.channels)
            return
        kind = "MP3" if sound.subtype.startswith("MPEG") else sound.format  # Also inside a WAV.
        name, position = _COMPRESSED.get(kind, header.kind), file.tell()
        # Without a Xing frame, an MP3's length is guessed from the size of its first frame.
        is_stated = sound.frames < _UNKNOWN_FRAMES_FROM and (
            name != "mp3" or re.search(b"Xing|Info", header.head[:64])
        )
        # Encoders of lossy formats count their padding in different ways.
        slack = 0 if _is_lossless(sound) else self.rate // 10
        is_misread = (sound.samplerate, sound.channels) != (self.rate, self.channels)
        counted = 0
        if kind in _COMPRESSED:
            seconds, is_steady = self._demuxer(file, name).measure()
            counted = round(seconds * self.rate)
            padding = slack if name != "mp3" else _MP3_PADDING_FRAMES if is_stated else 0
            is_misread |= not is_steady or counted > sound.frames + padding
        elif name == "wav":
            is_misread |= header.is_unfinished or header.has_samples_from(header.end or header.size)
        if is_misread:
            yield from self._demuxer(file, name).blocks(self.rate, self.channels)
            return
        file.seek(position)  # libsndfile shares it.
        done = 0
        for block in _read(sound, sound.frames):
            done += len(block)
            yield block
        if done < (sound.frames if is_stated else counted) - slack:
            raise self._cut_off()
        if name not in ("wav", *_COMPRESSED.values()) and header.has_samples_from(file.tell()):
            raise AudioError(f"the audio file holds more than its header states ({self.location})")

    def _rewound(self, stack: ExitStack) -> _Stream | None:
        sound, self._unread = self._unread, None
        if sound is None:
            return self._open(self._file, self._header, stack)
        self._file.seek(self._position)
        return sound

    def _open(self, file: IO[bytes], header: Header, stack: ExitStack) -> _Stream | None:
        """None if it is for FFmpeg."""
        is_cut_off = header.is_cut_off()
        # In a W64, libsndfile takes the floats of an extensible header for integers.
        is_float = header.kind == "w64" and _FLOAT_GUID in header.head[:128]
        if (header.kind in _FOR_FFMPEG or is_float) and not is_cut_off:
            return None
        file.seek(0)
        try:
            # libsndfile closes a descriptor that it cannot read, so it gets one of its own.
            handle = file if isinstance(file, io.BytesIO) else os.dup(file.fileno())
            sound = stack.enter_context(_Stream(handle))
        except soundfile.LibsndfileError as error:
            if is_cut_off:
                raise self._cut_off() from error
            # They may hold Speex, AAC or IMA4, or a video.
            if header.kind == "ogg" or (header.kind == "caf" and header.next_file() == header.size):
                return None
            raise self._unreadable(header) from error
        if is_cut_off:
            raise self._cut_off() if sound.frames else self._no_samples()
        if sound.format in ("RF64", "AU"):
            for stated, found in _SHORTENED.findall(sound.extra_info):
                if int(found) + 64 < int(stated) < 0x7FFF0000:
                    raise self._cut_off()
        return sound

    def _demuxer(self, file: IO[bytes], name: str | None) -> "Demuxer":
        from speechlm.formats.audio.ffmpeg import Demuxer  # Loading FFmpeg takes a while.

        if name not in ("wav", "w64", "caf", *_FOR_FFMPEG, *_COMPRESSED.values()):
            raise AudioError(f"files of different rates or channels were joined ({self.location})")
        return Demuxer(self.location, file, name)

    def _no_samples(self) -> AudioError:
        return AudioError(f"the audio file has a header but no samples ({self.location})")

    def _cut_off(self) -> AudioError:
        return AudioError(f"the audio file is cut off ({self.location})")

    def _unreadable(self, header: Header) -> AudioError:
        if header.kind == "sphere" and b"shorten" in header.head:
            return AudioError(
                f"the SPHERE file is compressed with shorten ({self.location}; "
                "write `sph2pipe -f wav FILE |` in wav.scp)"
            )
        if header.kind == "wav":
            return AudioError(
                f"the file is not audio in a known format ({self.location}: a WAV that is damaged, "
                "or has a codec such as G.722 or G.726; convert it to PCM)"
            )
        return AudioError(
            f"the file is not audio in a known format ({self.location}; convert it to WAV, FLAC, "
            "MP3, Ogg, Opus, M4A, AAC, MP4, WebM, MKV, WMA, AMR, AIFF or SPHERE)"
        )


def open_bytes(path: str) -> IO[bytes]:
    try:
        # Opening a named pipe would wait for ever.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise AudioError(f"the audio path is not a regular file ({path})")
        return open(path, "rb", buffering=0)
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise AudioError(f"the audio file does not exist ({path})") from error
    except OSError as error:
        raise AudioError(f"the audio file cannot be read ({path}: {error.strerror})") from error


@contextmanager
def open_recording(
    location: str, opener: Callable[[str], IO[bytes]] = open_bytes
) -> Iterator[Recording]:
    """Without another `opener`, the location is a file's name whatever it looks like."""
    try:
        with ExitStack() as stack:
            yield Recording(location, stack.enter_context(opener(location)), stack)
    except soundfile.LibsndfileError as error:
        raise AudioError(
            f"the audio file is damaged or cut off ({location}: {error.error_string})"
        ) from error
    except OSError as error:
        # EINVAL is a seek to where a damaged header points. A full disk is no fault of the file.
        if error.errno not in (errno.EIO, errno.ESTALE, errno.EINVAL):
            raise
        raise AudioError(f"the audio file cannot be read ({location}: {error.strerror})") from error


def _is_lossless(sound: _Stream) -> bool:
    return bool(sound.subtype.startswith(("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")))


def _read(sound: _Stream, frames: int) -> Iterator[np.ndarray]:
    size = _BLOCK_VALUES // sound.channels
    while frames and len(block := sound.read(min(size, frames), "float32", always_2d=True)):
        frames -= len(block)
        yield block


@contextmanager
def _copy(file: IO[bytes], start: int, end: int) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as copy:
        file.seek(start)
        for offset in range(start, end, _BLOCK_VALUES):
            copy.write(file.read(min(_BLOCK_VALUES, end - offset)))
        copy.flush()
        yield cast(IO[bytes], copy.raw)
