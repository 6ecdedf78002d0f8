"""SpeechBrain's manifests, whose `start` and `stop` count samples."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError
from speechlm.formats.audio.decoding import open_recording
from speechlm.formats.readers.fields import AudioFinder, Cells
from speechlm.formats.readers.times import seconds

_NAMES = "wav", "start", "stop", "duration"
_USUAL_SECONDS = 30
"""Stands for a duration that is missing."""
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\u2019\s])\d{3}(\1\d{3}){0,2}")
"""As spreadsheets show 16000. One of the forms, 16.000, could also be 16."""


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
            start, stop = _samples(row["start"] or 0), _samples(row["stop"] or 0)
            rate = rate_of(manifest, str(row["wav"])) if start or stop else 1
            is_grouped = any(_GROUPED.fullmatch(str(row[name])) for name in ("start", "stop"))
            length = (stop - start) / rate
            if is_grouped and not math.isclose(length, _duration(row), rel_tol=0.1, abs_tol=0.05):
                raise ValueError
            # As in SpeechBrain, an empty range runs to the end.
            row |= {"start": start / rate, "stop": -1 if stop in (0, start) else stop / rate}
        except ValueError:
            row["wav"] = AudioError(
                "`start` and `stop` must count samples in plain digits, such as 16000, or agree "
                f"with `duration` (they are {str(row['start'])[:20]!r} and "
                f"{str(row['stop'])[:20]!r})"
            )
        except AudioError as error:
            row["wav"] = error
        yield manifest, position, tuple(row), list(row.values())


@lru_cache(256)
def _spelt(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.lower() if name.lower() in _NAMES else name for name in names)


def _samples(value: Any) -> int:
    if grouped := _GROUPED.fullmatch(str(value)):
        return int(grouped[0].replace(grouped[1], ""))
    if not (number := float(str(value))).is_integer():
        raise ValueError
    return int(number)


def _duration(row: dict[str, Any]) -> float:
    with suppress(UserError):
        if (duration := seconds(row.get("duration"), "duration") or 0) > 0:
            return duration
    return _USUAL_SECONDS


def _counts_samples(row: dict[str, Any]) -> bool:
    """Its `duration` is in seconds, and too short for the range to be."""
    try:
        length = _samples(row["stop"]) - _samples(row["start"])
    except (KeyError, ValueError):
        return False
    duration = _duration(row)
    with suppress(ValueError):  # Taken for seconds, 8.000 samples at 8 kHz are 8 times too long.
        if 0 < float(row["stop"]) - float(row["start"]) <= 5 * duration:
            return False
    return "duration" in row and (length == 0 or length > 10 * max(duration, 1))
