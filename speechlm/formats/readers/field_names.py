"""Which column of a manifest is which field: by its usual names, or by the user's choice."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import lru_cache
from itertools import product
from pathlib import Path

from speechlm.errors import UserError, suggest
from speechlm.formats.readers.names import words_of
from speechlm.formats.readers.times import HOW_TO_CONVERT, REFUSED_UNITS, UNITS, plain_name

# Compared without case, spaces and punctuation. Where several occur, the earliest here wins.
_NAMES = {
    "audio": "audio_filepath audio_path audio_file audio_filename wav_filename wav_path wav_file "
    "wav audio path file_path file_name file source clip recording",
    "text": "text sentence transcript transcription target normalized_text raw_text txt wrd words "
    "text_normalized tgt_text",
    "text_file": "text_filepath",
    "id": "utt_id utterance_id id key uid utt segment_id",
    "speaker": "speaker speaker_id spk spk_id client_id speaker_name spkr spkr_id talker "
    "talker_id actor actor_id participant_id reader_id",
    "language": "lang language locale",
    "start": "offset start start_time begin begin_time",
    "end": "end end_time stop",
    "duration": "duration",
    "channel": "channel channel_id channel_index channel_selector chan",
    "set": "split set",
}
TIMES = ("start", "end", "duration")
CHOOSABLE = *_NAMES, "other"


def _spellings(field: str, units: tuple[str, ...]) -> Iterator[str]:
    """Such as `start_ms` and `Start in seconds`."""
    for choice, joint, unit in product(_NAMES[field].split(), ("", "in"), units):
        if unit or not joint:
            yield plain_name(choice) + joint + unit


_SPELLINGS = {
    field: list(_spellings(field, UNITS if field in TIMES else ("",))) for field in _NAMES
}
_UNREAD_TIMES = {name: field for field in TIMES for name in _spellings(field, REFUSED_UNITS)}
_LIKE_A_START = re.compile(r"(?<!answer)start|begin|onset|offset|timestamp|^(from|t0|times?)$")


class ChosenColumns:
    """From options such as `text=caption`. A column that is `other` is no field."""

    def __init__(self, options: Sequence[str] = ()) -> None:
        self.options = options
        self.fields: dict[str, str] = {}
        self.unmet: dict[str, str] = {}
        """The options whose column no manifest has had yet. Both are by the plain name."""
        for option in options:
            field, _, written = option.partition("=")
            if not (name := plain_name(written)):
                raise UserError(f"--column {option}: write FIELD=NAME, such as text=caption.")
            if field not in CHOOSABLE:
                raise UserError(f"--column {option}: no such field. {suggest(field, CHOOSABLE)}")
            if field in TIMES and not set(words_of(written)).isdisjoint(REFUSED_UNITS):
                raise UserError(f"--column {option}: its unit is not read. {HOW_TO_CONVERT}.")
            if name in self.fields or (field != "other" and field in self.fields.values()):
                raise UserError(f"--column {option}: its field or column is given twice. Drop one.")
            self.fields[name], self.unmet[name] = field, option


CHOSEN_COLUMNS = ContextVar("chosen_columns", default=ChosenColumns())  # noqa: B039


def require_chosen_columns(source: Path) -> None:
    for option in CHOSEN_COLUMNS.get().unmet.values():
        raise UserError(
            f"--column {option}: no table, JSON manifest or shard in {source} has that column. "
            "Correct its name."
        )


def chosen_field(name: str) -> str | None:
    """What the user has said that a column is."""
    return CHOSEN_COLUMNS.get().fields.get(plain_name(name))


def match_fields(names: tuple[str, ...]) -> dict[str, list[int]]:
    """For each field that is there, its positions in `names`: several if a name is repeated."""
    return _match(names, CHOSEN_COLUMNS.get())


def column_of(field: str, names: Iterable[str]) -> str | None:
    """Which of the names is that field, if any is."""
    names = tuple(names)
    return names[at[0]] if (at := match_fields(names).get(field)) else None


@lru_cache(maxsize=256)
def _match(names: tuple[str, ...], chosen: ChosenColumns) -> dict[str, list[int]]:
    positions = defaultdict(list)
    for position, name in enumerate(names):
        positions[plain_name(name)].append(position)
    found = {}
    for name, field in chosen.fields.items():
        if name in positions:
            found[field] = positions.pop(name)
            chosen.unmet.pop(name, None)
    found.pop("other", None)
    if "onset" in positions and "offset" in positions:  # Sound events end at their offset.
        found = {"start": positions.pop("onset"), "end": positions.pop("offset")} | found
    for field, spellings in _SPELLINGS.items():
        if spelling := next((name for name in spellings if name in positions), None):
            found.setdefault(field, positions[spelling])
    return found


def time_in_other_units(name: str) -> str | None:
    """The field of a column such as `start_frame`."""
    return None if chosen_field(name) else _UNREAD_TIMES.get(plain_name(name))


def may_be_start(name: str) -> bool:
    """Of a column that is no field, such as `start_ts`."""
    is_free = not match_fields((name,)) and not chosen_field(name)
    return is_free and _LIKE_A_START.search(plain_name(name)) is not None


def free_name(field: str) -> str:
    """For a column that a reader adds: one that the user has not given another meaning."""
    names = field, *_NAMES[field].split()
    return next((n for n in names if not chosen_field(n)), field)


def how_to_name(field: str) -> str:
    usual = ", ".join(_NAMES[field].split()[:10])
    return f"{usual}; or any other, with `--column {field}=NAME`"
