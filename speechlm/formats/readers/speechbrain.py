"""SpeechBrain's manifests, whose `start` and `stop` count samples."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError
from speechlm.formats.audio.decoding import open_recording
from speechlm.formats.readers.fields import AudioFinder, Cells, seconds

_NAMES = "wav", "start", "stop", "duration"
_USUAL_SECONDS = 30
"""Stands for a duration that is missing."""
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
"""As a German spreadsheet shows 16000, which must not pass for 16."""


def in_seconds(rows: Iterable[Cells]) -> Iterator[Cells]:
    """Rows of any other kind pass unchanged."""
    finder_of = lru_cache(1)(AudioFinder)

    @lru_cache(256)
    def rate_of(manifest: str, name: str) -> int:
        with open_recording(finder_of(manifest).locate(name)) as recording:
            return recording.rate

    for manifest, position, names, values in rows:
        spelt = _spelt(names)
        row = dict(zip(spelt, values, strict=False)) if "wav" in spelt else {}
        is_nested = isinstance(row.get("wav"), dict) and "file" in row["wav"]
        if is_nested:
            row |= {"start": 0, "stop": 0} | row["wav"]
            row["wav"] = row.pop("file")
        elif not _counts_samples(row):
            yield manifest, position, names, values
            continue
        try:
            if any(_THOUSANDS.fullmatch(str(row[name])) for name in ("start", "stop")):
                raise ValueError
            start, stop = (_whole(row[name] or 0) for name in ("start", "stop"))
            rate = rate_of(manifest, str(row["wav"])) if start or stop else 1
            # As in SpeechBrain, an empty range runs to the end.
            row |= {"start": start / rate, "stop": -1 if stop in (0, start) else stop / rate}
        except ValueError:
            row["wav"] = AudioError(
                "`start` and `stop` must count samples in plain digits, such as 16000 "
                f"(they are {str(row['start'])[:20]!r} and {str(row['stop'])[:20]!r})"
            )
        except AudioError as error:
            row["wav"] = error
        yield manifest, position, tuple(row), list(row.values())


@lru_cache(256)
def _spelt(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.lower() if name.lower() in _NAMES else name for name in names)


def _whole(value: Any) -> int:
    if not (number := float(str(value))).is_integer():
        raise ValueError
    return int(number)


def _counts_samples(row: dict[str, Any]) -> bool:
    """Its `duration` is in seconds, and too short for the range to be."""
    try:
        length, stated = _whole(row["stop"]) - _whole(row["start"]), row["duration"]
    except (KeyError, ValueError):
        return False
    try:
        duration = seconds(stated, "duration") or _USUAL_SECONDS
    except UserError:
        duration = _USUAL_SECONDS
    return length == 0 or length > 10 * max(duration, 1)
