"""SpeechBrain's manifests, whose `start` and `stop` count samples."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import groupby
from statistics import multimode
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError
from speechlm.formats.audio.decoding import open_recording
from speechlm.formats.readers.audio_finder import AudioFinder
from speechlm.formats.readers.fields import Cells
from speechlm.formats.readers.times import seconds
from speechlm.formats.spool import Spool

_NAMES = "wav", "start", "stop", "duration"
_USUAL_SECONDS = 30
"""Stands for a duration that is missing."""
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\u2019\s])\d{3}(\1\d{3}){0,2}")
"""As spreadsheets show 16000. One of the forms, 16.000, could also be 16."""


def in_seconds(rows: Iterable[Cells]) -> Iterator[Cells]:
    """Rows of any other kind pass unchanged."""
    for (manifest, has_wav), own in groupby(rows, lambda row: (row[0], "wav" in _spelt(row[2]))):
        yield from _converted(manifest, own) if has_wav else own  # noqa: B031


def _converted(manifest: str, given: Iterable[Cells]) -> Iterator[Cells]:
    rows, finder = Spool(given), AudioFinder(manifest)

    @lru_cache(256)
    def rate_of(name: str) -> int:
        with open_recording(finder.locate(name)) as recording:
            return recording.rate

    @cache
    def usually_samples(timed: bool) -> bool | None:
        """Of the rows with a range, and with or without a duration; None if there are none."""
        ranged = filter(_has_range, map(_by_name, rows))
        votes = (_counts_samples(row) for row in ranged if bool(_duration(row)) == timed)
        return max(multimode(votes), default=None)

    for cells in rows:
        row = _by_name(cells)
        known, counts_samples = None, _counts_samples(row)
        if _has_range(row) and not _duration(row):
            known = usually_samples(True)
            counts_samples = bool(usually_samples(False) if known is None else known)
        if isinstance(row.get("wav"), dict) and "file" in row["wav"]:
            row |= {"start": 0, "stop": 0} | row["wav"]
            row["wav"] = row.pop("file")
        elif not counts_samples:
            yield cells
            continue
        try:
            start, stop = _samples(row["start"] or 0), _samples(row["stop"] or 0)
            rate = rate_of(str(row["wav"])) if start or stop else 1
            is_grouped = any(_GROUPED.fullmatch(str(row[name])) for name in ("start", "stop"))
            agrees = math.isclose((stop - start) / rate, _duration(row), rel_tol=0.1, abs_tol=0.05)
            if is_grouped and not (agrees or known):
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
        yield manifest, cells[1], tuple(row), list(row.values())


@lru_cache(256)
def _spelt(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.lower() if name.lower() in _NAMES else name for name in names)


def _by_name(cells: Cells) -> dict[str, Any]:
    return dict(zip(_spelt(cells[2]), cells[3], strict=False))


def _has_range(row: dict[str, Any]) -> bool:
    return row.get("start") != row.get("stop") and "start" in row and "stop" in row


def _samples(value: Any) -> int:
    if grouped := _GROUPED.fullmatch(str(value)):
        return int(grouped[0].replace(grouped[1], ""))
    if not (number := float(str(value))).is_integer():
        raise ValueError
    return int(number)


def _duration(row: dict[str, Any]) -> float:
    """0 if it is missing."""
    with suppress(UserError):
        return max(seconds(row.get("duration"), "duration") or 0, 0)
    return 0


def _counts_samples(row: dict[str, Any]) -> bool:
    """Its `duration` is in seconds, and too short for the range to be."""
    try:
        length = _samples(row["stop"]) - _samples(row["start"])
    except (KeyError, ValueError):
        return False
    duration = _duration(row) or _USUAL_SECONDS
    with suppress(ValueError):  # Taken for seconds, 8.000 samples at 8 kHz are 8 times too long.
        if 0 < float(row["stop"]) - float(row["start"]) <= 5 * duration:
            return False
    return "duration" in row and (length == 0 or length > 10 * max(duration, 1))
