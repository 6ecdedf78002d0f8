"""Speakers that a diarizer has numbered: SPEAKER_00 of two recordings is not one person."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from itertools import groupby

from speechlm.formats.datadir import recording_of
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.spool import key_of, ordered

logger = logging.getLogger(__name__)

# SPEAKER_00, spk_0 or Speaker 1, as an id.
_NUMBERED = re.compile(r"(?:speaker|spk)_([0-9]{1,2})", re.IGNORECASE)


def per_recording(speakers: Mapping[str, str], segments: Mapping[str, str]) -> Mapping[str, str]:
    """With its recording before each such name, if they are counted anew in each recording.

    They are if half the recordings have the first number, and one has most numbers: a filter may
    have dropped some. A corpus that numbers its people throughout has many more than any recording.
    """
    numbers = DiskTable(
        (key, (recording_of(segments[key]), int(match[1])))
        for key, name in speakers.items()
        if (match := _NUMBERED.fullmatch(name)) and name != key and key in segments
    )
    casts = Counter(
        frozenset(number for _, number in own)
        for _, own in groupby(ordered(numbers.values()), key_of)
    )
    everyone = frozenset().union(*casts)
    with_first = sum(count for cast, count in casts.items() if min(everyone) in cast)
    largest = max(map(len, casts), default=0)
    if not (2 * largest > len(everyone) > 1 and 2 * with_first >= casts.total() > 1):
        return speakers
    logger.info(
        "The speakers are numbered anew in each recording, so each gets its recording's id before "
        "its name. If a number is one person throughout, give them names."
    )
    return DiskTable(
        (key, f"{numbers[key][0]}-{name}" if key in numbers else name)
        for key, name in speakers.items()
    )
