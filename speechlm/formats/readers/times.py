"""The times in a manifest, and the units that its names give them."""

import math
import re
from functools import lru_cache
from typing import Any

from speechlm.errors import UserError

_SECONDS = "s", "sec", "secs", "second", "seconds", "hhmmss", "hmmss", "mmss"
_MILLISECONDS = "ms", "msec", "msecs", "millis", "millisecond", "milliseconds"
UNITS = "", *_SECONDS, *_MILLISECONDS
# 1.30 minutes may be 78 s or 90 s, and nothing says at which rate samples or frames were counted.
REFUSED_UNITS = "min", "mins", "minutes", "h", "hours", "us", "sample", "samples", "frame", "frames"
HOW_TO_CONVERT = "Give the times in seconds or milliseconds"


@lru_cache(maxsize=256)
def plain_name(name: str) -> str:
    """Names are compared without case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


@lru_cache(maxsize=256)
def in_milliseconds(name: str) -> bool:
    last_word = re.split(r"[\W_]+", f"{name}_".casefold())[-2]  # So that from_s is not.
    return last_word.endswith(_MILLISECONDS)


def seconds(value: Any, name: str) -> float | None:
    """A time given as a number, or as hours:minutes:seconds. None if there is none."""
    if value is None or value == "":
        return None
    total, parts = 0.0, str(value).split(":", 2)
    try:
        for number, part in enumerate(map(float, parts)):
            # The 500 of 0:01:500 may be milliseconds.
            total = 60 * total + (math.nan if number and part > 60 else part)
    except ValueError:
        total = math.nan
    if not abs(total) < 1e12:
        raise UserError(f"a time is not in seconds, such as 1.5 ({name} is {str(value)[:40]!r})")
    return total * (0.001 if len(parts) == 1 and in_milliseconds(name) else 1.0)
