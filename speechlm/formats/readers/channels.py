"""A manifest's `channel` column, which people count from 0, from 1 or in letters."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache

from speechlm.formats.audio import AudioError
from speechlm.formats.audio.decoding import open_recording

UNUSED = "not needed, as no row picks a channel"
"""The fate of that column, until a row does."""
_SIDES = {"a": 0, "l": 0, "left": 0, "b": 1, "r": 1, "right": 1}
_MIX = re.compile(r"-1|mono|stereo|mix(ed)?|both|all|average|none|nan|\[.*,.*\]")


def parse_channel(value: str) -> int | None:
    """None stands for all of them."""
    if not value or _MIX.fullmatch(value.lower()):
        return None
    word = value.strip('[]" ').lower()
    if number := re.fullmatch(r"(?:ch|channel)?[ _]?(\d{1,2})(?:\.0)?", word):
        return int(number[1])
    if word not in _SIDES:
        raise AudioError(f"the channel is no number ({value[:40]!r})")
    return _SIDES[word]


def names_no_channels(values: Iterable[str]) -> bool:
    """Whether most of a column is something else, such as a broadcaster or a telephone."""
    balance = 0
    for value in values:
        try:
            balance += parse_channel(value) is not None
        except AudioError:
            balance -= 1
    return balance < 0


def numbering(
    fates: dict[str, str], rows: Iterable[tuple[str, int]]
) -> Callable[[str, int], int | None]:
    """From each row's file and channel: how to count a channel from 0. Says so in `fates`."""

    @lru_cache(1024)
    def count(path: str) -> int | None:
        try:
            with open_recording(path) as recording:
                return recording.channels
        except AudioError:
            return None  # Stage 2 lists it.

    names = [name for name, fate in fates.items() if fate == UNUSED]
    pairs = {(channel, count(path)) for path, channel in rows} if names else set()
    spare = {total - channel for channel, total in pairs if total and total > 1}
    first = int(min(spare, default=1) == 0 and all(channel for channel, _ in pairs))
    is_count = first == 1 and spare == {0}
    if is_count:
        fates |= dict.fromkeys(names, "not needed, as it is the number of channels")
    elif any(total != 1 for _, total in pairs):
        fates |= dict.fromkeys(names, f"segments (counted from {first})")
    elif pairs:
        fates |= dict.fromkeys(names, "not needed, as the files are mono")
    # A mono file is one side already, whichever that was.
    return lambda path, channel: None if is_count or count(path) == 1 else channel - first
