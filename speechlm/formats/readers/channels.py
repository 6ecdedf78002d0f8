"""A manifest's `channel` column, which people count from 0, from 1 or in letters."""

import logging
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError
from speechlm.formats.audio.archives import open_stored
from speechlm.formats.audio.decoding import open_recording
from speechlm.formats.readers.entries import Entry
from speechlm.formats.spool import Spool

logger = logging.getLogger(__name__)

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


def counted_from_zero(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Of entries whose channels are as their manifest counts them."""

    @lru_cache(1024)
    def count(location: str) -> int | None:
        try:
            with open_recording(location, open_stored) as recording:
                return recording.channels
        except AudioError:
            return None  # Stage 2 lists it.

    rows = Spool((entry.position, entry) for entry in entries)
    sources = (entry.audio for _, entry in rows if entry.audio)
    pairs = {(one.channel, count(one.location)) for one in sources if one.channel is not None}
    if pairs >= {(1, None), (2, None)} and all(channel and not total for channel, total in pairs):
        raise UserError(
            f"{next(iter(rows))[1].manifest}: the channels may count from 0 or from 1, and no "
            "recording is here to tell. Write `left` and `right`, or name files on this machine."
        )
    spare = {total - channel for channel, total in pairs if total and total > 1}
    first = int(min(spare, default=1) == 0 and all(channel for channel, _ in pairs))
    is_count = first == 1 and spare == {0}
    meaning = "is the number of channels, and not needed" if is_count else f"counts from {first}"
    logger.info(f"The channel column {meaning}.")
    for _, entry in rows:
        if (audio := entry.audio) and audio.channel is not None:
            # A mono file is one side already, whichever that was.
            is_whole = is_count or count(audio.location) == 1
            entry.audio = audio._replace(channel=None if is_whole else audio.channel - first)
        yield entry
