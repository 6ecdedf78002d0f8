"""Decoding with FFmpeg's libraries, for what libsndfile cannot read or would cut short.

They get an open file and one demuxer, so a playlist cannot make them open other files or URLs.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import IO, Any

import av
import numpy as np
from av.stream import Disposition

from speechlm.formats.audio.locations import AudioError

_BLOCK_VALUES = 1 << 18
# Beyond any codec's packet. Ogg's last one gets such a duration from a page that is out of step.
_LONGEST_PACKET_SECONDS = 100
_SLACK_SECONDS = 0.5
# The other demuxers only guess their times.
_WITH_TIMES = "mp4", "matroska"
_SHORTEST_GAP_SECONDS, _LONGEST_GAP_SECONDS = 0.1, 3600
# Each decoder's rate, and the first of its frame types that holds no speech.
_AMR = {"amrnb": (8000, 8), "amrwb": (16000, 9)}
# A tag need not be UTF-8. From version 19, PyAV allows that unasked, and refuses the option.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__[:2]) < 19 else {}


class Demuxer:
    """The audio track of a file that a player would choose."""

    def __init__(self, location: str, file: IO[bytes], name: str) -> None:
        self._location, self._file, self._name = location, file, name

    def rate_and_channels(self) -> tuple[int, int]:
        # Of a decoded frame: the header of HE-AAC states half the rate.
        with self._opened() as container:
            for frame in self._frames(container):
                return frame.sample_rate, frame.layout.nb_channels
        raise AudioError(f"the audio file has a header but no samples ({self._location})")

    def measure(self) -> tuple[float, bool]:
        """The seconds that its packets hold, and whether rate and channels stay the same."""
        ticks, shapes = 0, set()
        with self._opened() as container:
            stream = _track(container)
            longest = int(_LONGEST_PACKET_SECONDS / stream.time_base)
            for packet in container.demux(stream):
                if self._name == "mp3":
                    if not (shape := _mp3_shape(packet)):
                        continue
                    shapes.add(shape)
                if 0 < (packet.duration or 0) < longest:
                    ticks += packet.duration
            return float(ticks * stream.time_base), len(shapes) < 2

    def blocks(self, rate: int, channels: int) -> Iterator[np.ndarray]:
        """All that it holds, as float32 (frames, channels)."""
        shape = attrgetter("sample_rate", "format.name", "layout")
        with self._opened() as container:
            for (_, _, found), frames in itertools.groupby(self._in_time(container), shape):
                layout = None if found.nb_channels == channels else f"{channels}c"
                resampler = av.AudioResampler("flt", layout, rate, _BLOCK_VALUES // channels)
                for frame in itertools.chain(frames, [None]):
                    for block in resampler.resample(frame):
                        yield block.to_ndarray().reshape(-1, channels)

    def _in_time(self, container: Any) -> Iterator[av.AudioFrame]:
        """With silence where the track begins late or pauses, so that subtitles' times fit."""
        now = (container.start_time or 0) / av.time_base
        for frame in self._frames(container):
            rate = frame.sample_rate
            gap = frame.time - now if frame.time is not None and self._name in _WITH_TIMES else 0
            if gap > _LONGEST_GAP_SECONDS:
                raise AudioError(
                    f"the audio has a gap of over an hour ({self._location}, after {now:.0f} s; "
                    "convert it to WAV)"
                )
            missing = round(gap * rate) if gap > _SHORTEST_GAP_SECONDS else 0
            for done in range(0, missing, rate):
                yield _silence(min(rate, missing - done), rate)
            now += (missing + frame.samples) / rate
            frame.pts = None
            yield frame

    def _frames(self, container: Any) -> Iterator[av.AudioFrame]:
        stream, end = _track(container), 0.0
        amr = _AMR.get(stream.codec_context.name)
        for packet in container.demux():
            if packet.pts is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            is_junk = self._name == "mp3" and packet.size and not _mp3_shape(packet)
            if packet.stream is stream and not is_junk:
                yield from (amr and _amr_pause(packet, *amr)) or packet.decode()
        stated = container.duration if self._name in _WITH_TIMES else None
        if stated and end < stated / av.time_base - _SLACK_SECONDS:
            raise AudioError(f"the audio file is cut off ({self._location})")

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        self._file.seek(0)
        options = {"protocol_whitelist": "none"}
        options |= {"ignore_length": "1"} if self._name == "wav" else {}
        try:
            with av.open(
                self._file, "r", self._name, container_options=options, **_ANY_TAGS
            ) as container:
                if not container.streams.audio or not _track(container).codec_context:
                    raise AudioError(f"the file has no audio track that is read ({self._location})")
                yield container
        except av.FFmpegError as error:
            raise AudioError(
                f"the audio file is damaged or cut off ({self._location}: {error.strerror})"
            ) from error


def _track(container: Any) -> Any:
    return max(container.streams.audio, key=lambda one: Disposition.default in one.disposition)


def _silence(samples: int, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.zeros((1, samples), np.float32), "fltp", "mono")
    frame.sample_rate = rate
    return frame


def _amr_pause(packet: av.Packet, rate: int, first_kind: int) -> list[av.AudioFrame]:
    """Phones store 20 ms of silence as a packet without speech, which FFmpeg refuses."""
    is_pause = 0 < packet.size <= 6 and bytes(packet)[0] >> 3 & 15 >= first_kind
    return [_silence(rate // 50, rate)] if is_pause else []


def _mp3_shape(packet: av.Packet) -> tuple[int, int, bool] | None:
    """The bits that give a frame's rate and channels. Tags come as packets too, and have none."""
    head = bytes(packet)[:4]
    if len(head) == 4 and head[0] == 0xFF and head[1] >= 0xE0:
        return head[1] & 0x1E, head[2] & 0x0C, head[3] >= 0xC0
    return None
