"""The usual names of a manifest's fields, shared by JSON keys and spreadsheet columns."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby, repeat, starmap
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio import AudioSource
from speechlm.formats.audio.locations import Resolver, is_command, is_url
from speechlm.formats.datadir import MARKS_TABLE
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.listing import AUDIO_SUFFIXES
from speechlm.formats.readers.channels import is_mix, parse_channel
from speechlm.formats.readers.columns import MAX_COLUMNS, cells_of
from speechlm.formats.readers.entries import CHANNEL, Entry
from speechlm.formats.spool import Row, Spool, key_of

# Compared without case, spaces and punctuation. Where several occur, the earliest here wins.
_NAMES = {
    "audio": "audio_filepath audio_path audio_file audio_filename wav_filename wav_path wav_file "
    "wav audio path file_path file_name file source clip recording",
    "text": "text sentence transcript transcription target normalized_text raw_text txt wrd words",
    "id": "utt_id utterance_id id key uid utt segment_id",
    "speaker": "speaker speaker_id spk spk_id client_id speaker_name",
    "language": "lang language locale",
    "start": "offset start start_time begin begin_time",
    "end": "end end_time stop",
    "duration": "duration",
    "channel": "channel channel_id channel_index channel_selector chan",
    "set": "split set",
}
_FATES = {
    "audio": "wav.scp",
    "text": "text",
    "id": "the ids",
    "speaker": "utt2spk",
    "language": "utt2lang",
    "start": "segments",
    "end": "segments",
    "duration": "used only to end a segment",
    "channel": CHANNEL,
    "set": MARKS_TABLE,
}
_UNITS = {"": 1.0, "s": 1.0, "sec": 1.0, "secs": 1.0, "seconds": 1.0, "ms": 0.001}
_TIMES = ("start", "end", "duration")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


@lru_cache(maxsize=256)
def match_fields(names: tuple[str, ...]) -> dict[str, list[int]]:
    """For each field that is there, its positions in `names`: several if a name is repeated."""
    positions = defaultdict(list)
    for position, name in enumerate(names):
        positions[_plain(name)].append(position)
    found = {}
    for field, choices in _NAMES.items():
        units = _UNITS if field in _TIMES else [""]
        spellings = (_plain(choice) + unit for choice in choices.split() for unit in units)
        if spelling := next((name for name in spellings if name in positions), None):
            found[field] = positions[spelling]
    return found


@lru_cache(maxsize=256)
def _other_columns(names: tuple[str, ...]) -> list[tuple[int, str, bool]]:
    """Position and name of each column that is no field, and whether it may name more audio."""
    taken = {at for positions in match_fields(names).values() for at in positions}
    return [
        (at, name + f" {at + 1}" * (not name or name in names[:at]), not _is_audio_name(name))
        for at, name in enumerate(names)
        if at not in taken
    ]


def _is_audio_name(name: str) -> bool:
    return "audio" in match_fields((name,))


def usual_names(field: str) -> str:
    return ", ".join(_NAMES[field].split()[:10])


class AudioFinder:
    """Finds a manifest's audio: beside it, above it, or in the usual subfolders."""

    def __init__(self, manifest: Path) -> None:
        folder = Path(os.path.abspath(manifest)).parent
        usual = [folder / name for name in ("clips", "wavs", "wav", "audio", "audios")]
        bases = [folder, *filter(Path.is_dir, usual), *folder.parents, Path.cwd()]
        self._resolver = Resolver(bases)
        self._folder = str(folder)

    def find(self, name: str) -> str | None:
        has_suffix = name.lower().endswith(AUDIO_SUFFIXES)
        for suffix in [""] if has_suffix else [*AUDIO_SUFFIXES, ""]:
            if (found := self._resolver.find(name + suffix)) and not os.path.isdir(found):
                return found
        return None

    def locate(self, name: str) -> str:
        """The file's absolute path, or where it was expected. URLs and commands stay."""
        if is_command(name):
            return name
        # SpeechBrain's manifests start their paths with this placeholder.
        name = re.sub(r"^(\{data_root\}|\$data_root)/", "", name)
        if found := self.find(name):
            return found
        return name if is_url(name) else os.path.join(self._folder, name)


def seconds(value: Any, name: str) -> float | None:
    """A time given as a number, or as hours:minutes:seconds. None if there is none."""
    if value is None or value == "":
        return None
    total = 0.0
    try:
        for part in str(value).split(":", 2):
            total = 60 * total + float(part)
    except ValueError:
        total = math.nan
    if not abs(total) < 1e12:
        raise UserError(f"a time is not in seconds, such as 1.5 ({name} is {str(value)[:40]!r})")
    return total * (0.001 if _plain(name).endswith("ms") else 1.0)


def scalar(value: Any, name: str) -> str:
    if isinstance(value, dict | list | bool):
        raise UserError(f"a value is not a string ({name} is {str(value)[:40]})")
    return "" if value is None else str(value).strip()


def entries_of(
    manifest: Path, rows: Iterable[tuple[int, tuple[str, ...], Sequence[Any]]]
) -> Iterator[Entry]:
    """Read rows of (position, field names, values)."""
    finder = AudioFinder(manifest)
    has_audio = has_starts = False
    fates: dict[str, str] = {}
    last_names: tuple[str, ...] = ()
    channel_votes = 0

    def parsed(position: int, names: tuple[str, ...], values: Sequence[Any]) -> Row:
        nonlocal has_audio, has_starts, last_names, channel_votes
        row = _fields_of(f"{manifest}:{position}", names, values)
        entry = _entry(position, row, finder)
        entry.columns = tuple(_other_cells(names, values, finder))
        channel = next(cells_of(*row["channel"]), None) if "channel" in row else None
        if channel and not is_mix(channel[1]):
            channel_votes += -1 if parse_channel(channel[1]) is None else 1
        if names != last_names and len(fates) < 2 * MAX_COLUMNS:
            last_names = names
            fates.update({names[at[0]]: _FATES[field] for field, at in match_fields(names).items()})
            for at, name, _ in _other_columns(names):
                if names[at] and not (at < len(values) and isinstance(values[at], dict)):
                    fates[name] = "not kept, as it is empty"  # Unless a row has a value.
        has_audio |= "audio" in match_fields(names)
        has_starts |= bool(entry.audio and entry.audio.start)
        return *entry.as_row(), row.get("duration"), channel

    spool = Spool(starmap(parsed, rows))
    # A duration alone is not trusted, except that a recording's first segment may omit its 0.
    divided: Iterator[bool | None] = repeat(False)
    if has_starts:
        sources = Spool(audio for _, _, audio, *_ in spool if audio)
        later = groupby(location for location, start, _, _ in sources if start)
        divided = DiskTable((location, True) for location, _ in later).get_many(
            map(key_of, sources)
        )
    for row in spool:
        entry, duration = Entry.from_row(row[:-2]), row[-2]
        audio, entry.fates = entry.audio, fates
        if audio is None and has_audio:
            entry.fault = entry.fault or "the entry names no audio file"
        elif audio and next(divided) and duration and audio[1:3] == (0.0, None):
            try:
                entry.audio = audio._replace(end=seconds(duration[1], duration[0]))
            except UserError as error:
                entry.audio, entry.fault = None, str(error)
        if (channel := row[-1]) and channel_votes < 0:  # A broadcaster, say, or a telephone.
            entry.columns += (channel,)
        elif channel and not is_mix(channel[1]):
            entry.channel = parse_channel(channel[1])
            if entry.channel is None:
                entry.audio, entry.fault = None, f"the channel is no number ({channel[1][:40]!r})"
        yield entry


def _other_cells(
    names: tuple[str, ...], values: Sequence[Any], finder: AudioFinder
) -> Iterator[tuple[str, str]]:
    for at, column, may_be_audio in _other_columns(names):
        for name, value in cells_of(column, values[at]) if at < len(values) else ():
            is_file = may_be_audio and value.lower().endswith(AUDIO_SUFFIXES)
            yield name, (is_file and finder.find(value)) or value


def _fields_of(
    place: str, names: tuple[str, ...], values: Sequence[Any]
) -> dict[str, tuple[str, Any]]:
    """Each field that the row has, with its name there and its value."""
    row = {}
    for field, at in match_fields(names).items():
        given = [values[column] for column in at if column < len(values)]
        if len(given) > 1 and any(value != given[0] for value in given[1:]):
            raise UserError(f"{place}: {names[at[0]]!r} is given twice. Rename or delete one.")
        if given:
            row[field] = names[at[0]], given[0]
    return row


def _entry(position: int, row: Mapping[str, tuple[str, Any]], finder: AudioFinder) -> Entry:
    def word(field: str) -> str:
        name, value = row.get(field, (field, None))
        if field == "audio" and isinstance(value, dict):  # As Hugging Face datasets export it.
            value = value.get("path")
        return scalar(value, name)

    def time(field: str) -> float | None:
        name, value = row.get(field, (field, None))
        return seconds(value, name)

    entry = Entry(position)
    try:
        entry.set = next(cells_of("", row.get("set", ("", ""))[1]), ("", ""))[1]
        entry.id = word("id")
        if row.get("text", ("", None))[1] is not None:
            entry.text = word("text")
        entry.speaker, entry.language = word("speaker"), word("language")
        if name := word("audio"):
            start, end = time("start"), time("end")
            if start is not None and end is None and (duration := time("duration")) is not None:
                end = start + duration
            entry.audio = AudioSource(finder.locate(name), start or 0.0, None if end == -1 else end)
    except UserError as error:
        entry.fault = str(error)
    return entry
