"""The values of wav.scp: a path, `command |`, `archive:offset[+size]`, or `mix:{...}`."""

import json
import os
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from speechlm.errors import UserError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_ARCHIVE = re.compile(r"(.+):([0-9]{1,18})(?:\+([0-9]{1,18}))?")
_MIXTURE = "mix:"
EMBEDDED = "data:audio;base64,"
"""Before a whole file, as a conversation may hold one."""
UNWRITABLE = re.compile(r"[\r\n\ud800-\udfff]")
"""In a line of a table. Python gives surrogates for a file name that is not UTF-8."""
ARROW = ".arrow"
COLUMNAR, TARS = (".parquet", ARROW), (".tar", ".tar.gz", ".tgz")


class AudioError(UserError):
    """One recording or segment cannot be used."""


class AudioSource(NamedTuple):
    location: str
    """A value of wav.scp."""
    start: float = 0.0
    end: float | None = None
    """In seconds; None is the end of the recording."""
    channel: int | None = None
    """Counted from 0; None mixes them all."""


class Track(NamedTuple):
    """Part of a file, as one voice of a mixture."""

    file: str
    start: float = 0.0
    end: float | None = None
    channel: int | None = None
    offset: float = 0.0
    """Where it begins in the mixture, in seconds."""
    speed: float = 1.0
    gain: float = 1.0
    snr: float | None = None
    """In dB below the first track that has none."""


def is_mixture(location: str) -> bool:
    return location.startswith(_MIXTURE + "{")


def format_mixture(tracks: Sequence[Track], seconds: float | None = None) -> str:
    """`seconds` cuts it or pads it with silence."""
    defaults = Track._field_defaults
    written = [
        {k: v for k, v in track._asdict().items() if k == "file" or v != defaults[k]}
        for track in tracks
    ]
    return _MIXTURE + json.dumps({"tracks": written, "seconds": seconds})


def parse_mixture(location: str) -> tuple[list[Track], float | None]:
    try:
        mixture = json.loads(location.removeprefix(_MIXTURE))
        tracks, seconds = [Track(**track) for track in mixture["tracks"]], mixture.get("seconds")
        sound = all(
            isinstance(t.file, str)
            and isinstance(t.channel, int | None)
            and all(0 <= x < 1e6 for x in (t.start, t.offset, t.gain))
            and all(x is None or 0 <= x < 1e6 for x in (t.end, seconds))
            and 0.01 <= t.speed <= 100
            and (t.snr is None or abs(t.snr) <= 200)
            for t in tracks
        )
        if tracks and sound:
            return tracks, seconds
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise AudioError(f"the mixture is not well formed ({location[:200]})")


def parts_of(location: str) -> list[str]:
    """Where each track of a mixture lies; any other location is its own only part."""
    if is_mixture(location):
        with suppress(AudioError):  # Opening it reports that.
            return [track.file for track in parse_mixture(location)[0]]
    return [location]


def location_of(source: AudioSource) -> str:
    """A part of a file becomes a mixture of one track."""
    is_whole = source == AudioSource(source.location)
    return source.location if is_whole else format_mixture([Track(*source)])


def source_of(location: str) -> AudioSource:
    """The reverse of `location_of`."""
    with suppress(AudioError):
        if is_mixture(location) and len(tracks := parse_mixture(location)[0]) == 1:
            return AudioSource(*tracks[0][:4])
    return AudioSource(location)


def with_parts(location: str, moved: Callable[[str], str]) -> str:
    if not is_mixture(location):
        return moved(location)
    try:
        tracks, seconds = parse_mixture(location)
    except AudioError:  # Opening it reports that.
        return location
    return format_mixture([track._replace(file=moved(track.file)) for track in tracks], seconds)


def is_command(location: str) -> bool:
    return location.rstrip().endswith("|")


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def split_archive(location: str) -> tuple[str, int | None, int | None]:
    """`a.bin:12+34` gives the file, the byte offset and the size; a plain path has neither."""
    if location[-1:].isdigit() and (match := _ARCHIVE.fullmatch(location)):
        return match[1], int(match[2]), int(match[3]) if match[3] else None
    return location, None, None


def is_shard(path: str) -> bool:
    return path.lower().endswith(COLUMNAR + TARS)


def in_shard(shard: Path, place: int, size: int) -> str:
    """A byte range of an unpacked tar; or a row and a column of a columnar file, counted from 0.

    For each later clip of a cell, the column is counted on by the file's number of columns.
    The zeros make locations sort in the order in which they lie.
    """
    return f"{os.path.abspath(shard)}:{place:012}+{size}"


def place_in_shard(location: str) -> tuple[str, int, int] | None:
    """What `in_shard` was given, if it made the location."""
    path, place, size = split_archive(location)
    return None if place is None or size is None or not is_shard(path) else (path, place, size)


def shard_of(location: str) -> str | None:
    return place[0] if (place := place_in_shard(location)) else None


def is_stream(shard: str) -> bool:
    """Whether it is quick to read only from front to back."""
    return not shard.lower().endswith(".tar")


def stream_of(location: str) -> str | None:
    shard = shard_of(parts_of(location)[0])
    return shard if shard and is_stream(shard) else None


def files_named(location: str) -> list[str]:
    """The file of a location; for a command, every word that looks like a file."""
    if location.startswith(EMBEDDED):
        return []
    if not is_command(location):
        return [split_archive(part)[0] for part in parts_of(location) if not is_mixture(part)]
    words = location.split()
    if "'" in location or '"' in location or "\\" in location:
        try:
            words = shlex.split(location)
        except ValueError:
            return []
    paths = (word.rstrip("|") for word in words)
    return [path for path in paths if re.search(r"\w/|/\w|\.[A-Za-z]", path)]


def is_absent(location: str) -> bool:
    """Whether a location names a file that is not on this machine."""
    return not is_command(location) and not all(map(os.path.exists, files_named(location)))


def started_from(root: Path | None, location: str) -> str:
    """What to open, so that a command runs in `root` and a mixture's relative paths start there."""
    if root and is_command(location) and not location.startswith(("cd /", "cd '/")):
        return f"cd {shlex.quote(str(root))} && {location}"
    if root and is_mixture(location):
        return with_parts(location, lambda part: os.path.join(root, part))
    return location
