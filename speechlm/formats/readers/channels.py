"""A manifest's `channel` column, which people count from 0, from 1 or in letters."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache

from speechlm.formats.audio import AudioError, open_recording

_SIDES = {"a": 0, "l": 0, "left": 0, "b": 1, "r": 1, "right": 1}


def parse_channel(value: str) -> int | None:
    """None for anything else, such as "both" or the name of a broadcaster."""
    word = value.strip('[]" ').lower()
    number = re.fullmatch(r"(?:ch|channel)?[ _]?(\d{1,2})(?:\.0)?", word)
    return int(number[1]) if number else _SIDES.get(word)


def is_mix(value: str) -> bool:
    words = r"-1|mono|stereo|mix(ed)?|both|all|average|none|nan|\[.*,.*\]"
    return re.fullmatch(words, value.lower()) is not None


def numbering(rows: Iterable[tuple[str, int]]) -> tuple[Callable[[str, int], int | None], str]:
    """From each row's file and channel: how to count a channel from 0, and that in words."""

    @lru_cache(1024)
    def count(path: str) -> int | None:
        try:
            with open_recording(path) as recording:
                return recording.channels
        except AudioError:
            return None  # Stage 2 lists it.

    pairs = {(channel, count(path)) for path, channel in rows}
    spare = {total - channel for channel, total in pairs if total and total > 1}
    if all(total == 1 for _, total in pairs):
        return lambda *_: None, "not needed, as the files are mono"
    first = int(min(spare, default=1) == 0 and all(channel for channel, _ in pairs))
    if first and spare == {0}:
        return lambda *_: None, "not needed, as it is the number of channels"
    # A mono file is one side already, whichever that was.
    return (
        lambda path, channel: None if count(path) == 1 else channel - first,
        f"segments (counted from {first})",
    )
