"""SpeechBrain's manifests, whose `start` and `stop` count samples."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from speechlm.formats.audio import AudioError
from speechlm.formats.audio.decoding import open_recording
from speechlm.formats.readers.fields import AudioFinder, Cells


def in_seconds(rows: Iterable[Cells]) -> Iterator[Cells]:
    """Rows of any other kind pass unchanged."""
    finder_of = lru_cache(1)(AudioFinder)

    @lru_cache(256)
    def rate_of(manifest: str, name: str) -> int:
        with open_recording(finder_of(manifest).locate(name)) as recording:
            return recording.rate

    for manifest, position, names, values in rows:
        row = dict(zip(names, values, strict=False)) if "wav" in names else {}
        is_nested = isinstance(row.get("wav"), dict) and "file" in row["wav"]
        if is_nested:
            row |= {"start": 0, "stop": 0} | row["wav"]
            row["wav"] = row.pop("file")
        elif not _counts_samples(row):
            yield manifest, position, names, values
            continue
        try:
            start, stop = (int(str(row[name] or 0)) for name in ("start", "stop"))
            rate = rate_of(manifest, str(row["wav"])) if start or stop else 1
            # As in SpeechBrain, an empty range runs to the end.
            row |= {"start": start / rate, "stop": -1 if stop in (0, start) else stop / rate}
        except ValueError:
            row["wav"] = AudioError("`start` and `stop` are not whole numbers of samples")
        except AudioError as error:
            row["wav"] = error
        yield manifest, position, tuple(row), list(row.values())


def _counts_samples(row: dict[str, Any]) -> bool:
    """Its `duration` is in seconds, and too short for the range to be."""
    try:
        start, stop, duration = (
            int(str(row["start"])),
            int(str(row["stop"])),
            float(row["duration"]),
        )
    except (KeyError, ValueError, TypeError):
        return False
    return stop == start or stop - start > 10 * max(duration, 1)
