"""From a row with named cells to an `Entry`. JSON keys and spreadsheet columns share the names."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby, pairwise
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio import AudioSource
from speechlm.formats.audio.resolver import first_rows
from speechlm.formats.datadir import MARKS_TABLE
from speechlm.formats.datadir.messages import names_clip
from speechlm.formats.disk_table import DiskSet
from speechlm.formats.listing import AUDIO_SUFFIXES
from speechlm.formats.readers.audio_finder import AudioFinder
from speechlm.formats.readers.channels import counted_from_zero, names_no_channels, parse_channel
from speechlm.formats.readers.columns import as_text, cells_of, is_prose, log_fates
from speechlm.formats.readers.entries import NO_VALUE, Entry, as_speaker
from speechlm.formats.readers.field_names import (
    chosen_field,
    column_of,
    match_fields,
    may_be_start,
    time_in_other_units,
)
from speechlm.formats.readers.times import HOW_TO_CONVERT, plain_name, seconds
from speechlm.formats.spool import Row, Spool, key_of, ordered

logger = logging.getLogger(__name__)

_NAME_THE_TIMES = (
    "but no columns are named like both times of a part. Name them with "
    "`--column start=NAME --column end=NAME`"
)
_NO_TEXT = (NO_VALUE | {"NA"}) - {"null"}  # German counts from null.
_FATES = {
    "audio": "wav.scp",
    "text": "text",
    "text_file": "text",
    "id": "the ids",
    "speaker": "utt2spk",
    "language": "utt2lang",
    "set": MARKS_TABLE,
}

Cells = tuple[str, int, tuple[str, ...], Sequence[Any]]
"""A manifest, the position of a row in it, and that row's names and values."""


def scalar(value: Any, name: str) -> str:
    if isinstance(value, UserError):  # A shard's reader says why there is none.
        raise value
    if isinstance(value, dict | list | bool):
        raise UserError(f"a value is not a string ({name} is {str(value)[:40]})")
    return "" if value is None else str(value).strip()


class _Row:
    """Its cells by the fields that they stand for, and the others by their own names."""

    def __init__(self, cells: Cells) -> None:
        self.manifest, self.position, names, values = cells
        self.names: dict[str, str] = {}
        self.values: dict[str, Any] = {}
        others = dict(enumerate(values[: len(names)]))
        for field, (first, *repeats) in match_fields(names).items():
            if first in others:
                self.names[field], self.values[field] = names[first], others.pop(first)
            for at in repeats:
                if at in others and others.pop(at) != self.values[field]:
                    place = f"{self.manifest}:{self.position}"
                    raise UserError(f"{place}: {names[at]!r} is given twice. Rename one.")
        if isinstance(audio := self.values.get("audio"), dict):  # As Hugging Face exports it.
            self.values["audio"] = audio.get("path")
        named, numbered = [], []
        for at, value in others.items():
            if names[at] and names.index(names[at]) == at:
                named.append((names[at], value))
            elif as_text(value):  # Its name is missing, or is that of an earlier one.
                numbered.append((f"{names[at] or 'column'} {at + 1}", value))
        self.columns = cells_of(named + numbered)
        self._named = named

    def nested(self) -> dict[str, Any]:
        """The columns that were lists or objects, as they were."""
        return {n: v for n, v in self._named if isinstance(v, list | dict) and n in self.columns}

    def cell(self, field: str) -> str:
        value = self.values.get(field)
        return "" if isinstance(value, UserError) else as_text(value)

    def word(self, field: str) -> str:
        return scalar(self.values[field], self.names[field]) if field in self.values else ""

    def time(self, field: str) -> float | None:
        return seconds(self.values[field], self.names[field]) if field in self.values else None


def fields_and_columns(cells: Cells) -> tuple[dict[str, str], dict[str, str]]:
    row = _Row(cells)
    return {field: row.cell(field) for field in row.values}, row.columns


def entries_of(cells: Iterable[Cells]) -> Iterator[Entry]:
    """Read the rows of a manifest's shards."""
    spool = Spool(cells)
    fields: dict[str, str] = {}
    timelike: set[str] = set()
    for names, _ in groupby(names for _, _, names, _ in spool):
        fields |= {names[at[0]]: field for field, at in match_fields(names).items()}
        timelike.update(name for name in names if time_in_other_units(name) or may_be_start(name))
    present = set(fields.values())
    _require_read_times(spool, fields, timelike)
    if "audio" in present and "text" in present:
        _require_words(spool)
    if "channel" in present and names_no_channels(_Row(row).cell("channel") for row in spool):
        present.remove("channel")
    fates = {n: _FATES.get(f, "segments, for parts") for n, f in fields.items() if f in present}
    log_fates(f"The columns of {next(map(key_of, spool), '')}", fates)
    if "audio" in present and present.isdisjoint({"text", "text_file"}):
        logger.info("None is named like a transcript. If one is that, pass `--column text=NAME`.")
    entries = _entries(spool, present)
    return counted_from_zero(entries) if "channel" in present else entries


def _require_words(spool: Spool) -> None:
    """`target` may be a second clip, and `sentence` or `words` a number beside the transcript."""

    def texts() -> Iterator[_Row]:
        return (row for row in map(_Row, spool) if row.cell("text"))

    row = next(texts(), None)
    if row is None or plain_name(name := row.names["text"]) == "text" or chosen_field(name):
        return
    place = f"{row.manifest}:{row.position}"
    if all(names_clip(one.cell("text")) for one in texts()):
        raise UserError(
            f"{place}: {name!r} would be the transcript, but it names clips. To keep them as "
            f"a second audio table, pass `--column other={name}`."
        )
    rivals = [one for one in row.columns if one.lower() == "utterance" or column_of("text", [one])]
    rivals = [one for one in rivals if is_prose(row.columns[one])]
    if rivals and all(one.cell("text").isdigit() for one in texts()):
        raise UserError(
            f"{place}: {name!r} would be the transcript, but it holds only numbers. Say which is, "
            f"as with `--column text={rivals[0]}`."
        )


def _require_read_times(spool: Spool, fields: dict[str, str], timelike: set[str]) -> None:
    starts = [name for name, field in fields.items() if field == "start"]
    has_end = not {"end", "duration"}.isdisjoint(fields.values())
    for name in sorted(timelike):
        if (field := time_in_other_units(name)) and not (starts if field == "start" else has_end):
            _refuse_if_it_divides(spool, name, f"in a unit that is not read. {HOW_TO_CONVERT}")
    if not (starts and has_end):
        ends = [name for name, field in fields.items() if field == "end"]
        for name in starts or sorted(filter(may_be_start, timelike)) or ends:
            _refuse_if_it_divides(spool, name, _NAME_THE_TIMES, is_guess=True)


def _refuse_if_it_divides(spool: Spool, name: str, why: str, is_guess: bool = False) -> None:
    """Each row would get the whole recording. With a clip to each, such times are only a note.

    If it `is_guess` that the column holds starts, both rows need one, and no transcript in common.
    """

    def cells(row: _Row) -> Row:
        own = row.cell("end") if name == row.names.get("end") else row.columns.get(name)
        times = row.cell("start"), own
        return row.cell("audio"), row.manifest, row.position, times, row.cell("text")

    rows = ordered(cells(row) for row in map(_Row, spool) if row.cell("audio"))
    for (_, manifest), own in groupby(rows, lambda row: row[:2]):
        for (*_, earlier_times, earlier_text), (*_, position, times, text) in pairwise(own):
            have_times = any(earlier_times) and any(times)
            share_text = bool(text) and text == earlier_text
            if times != earlier_times and (not is_guess or (have_times and not share_text)):
                raise UserError(
                    f"{manifest}:{position}: {name!r} divides a recording, {why}, "
                    f"or ignore it with `--column other={name}`."
                )


def _entries(spool: Spool, fields: set[str]) -> Iterator[Entry]:
    divided: Container[str] = ()
    if "start" in fields and "duration" in fields:
        divided = DiskSet.of(row.cell("audio") for row in map(_Row, spool) if row.cell("start"))
    has_sentences = cache(lambda: "audio" in fields and _has_sentences(spool))
    share_names = cache(partial(_speakers_share_names, spool))
    for row, finder_of in _with_finders(spool):
        entry = Entry(row.manifest, row.position, set=row.cell("set"), columns=row.columns)
        for name, value in row.columns.items():
            if value.lower().endswith(AUDIO_SUFFIXES) and "audio" not in match_fields((name,)):
                entry.columns[name] = finder_of(name).find(value) or value
        if "channel" not in fields and row.cell("channel"):  # It is a label like any other.
            entry.columns[row.names["channel"]] = as_text(row.values.pop("channel"))
        if (nested := row.nested()) and entry.asks:
            entry.nested = nested
        try:
            entry.id = row.word("id")
            entry.text = None if row.values.get("text") is None else row.word("text")
            entry.speaker, entry.language = as_speaker(row.word("speaker")), row.word("language")
            if (mark := entry.text) in _NO_TEXT and has_sentences():
                entry.text = None
                raise UserError(
                    f"its transcript stands for a missing value ({mark}; if that was said, "
                    "add a full stop)"
                )
            if "audio" in fields and finder_of("text").names_text_file(name := entry.text or ""):
                entry.text = None  # If the file is missing, its name is no reference.
                entry.text = finder_of("text").read(name)
            if not entry.text and (name := row.word("text_file")):
                entry.text = finder_of("text_file").read(name)
            if entry.text:
                entry.text = entry.text.replace("_x000D_", " ")  # Excel's carriage return.
            if "audio" in fields and (row.word("audio") or not entry.asks):
                entry.audio = _audio(row, finder_of("audio"), divided, share_names)
        except UserError as error:
            entry.fault = str(error)
        yield entry


def _with_finders(spool: Spool) -> Iterator[tuple[_Row, Callable[[str], AudioFinder]]]:
    """Each row, with the finder for any field or column of its manifest."""
    for manifest, own in groupby(map(_Row, spool), lambda row: row.manifest):
        first, rows = first_rows(own)
        cells = [row.columns | {field: row.cell(field) for field in row.values} for row in first]
        finder_of = cache(partial(_finder, manifest, cells))
        yield from ((row, finder_of) for row in rows)


def _finder(manifest: str, cells: list[dict[str, str]], column: str) -> AudioFinder:
    return AudioFinder(manifest, [row.get(column, "") for row in cells])


def _has_sentences(spool: Spool) -> bool:
    """Among single words or syllables, `NA` and `None` are such too."""
    texts = (row.cell("text") for row in map(_Row, spool))
    is_sentence = Counter(is_prose(text) for text in texts if text and text not in _NO_TEXT)
    return is_sentence[True] > is_sentence[False]


def _speakers_share_names(spool: Spool) -> bool:
    rows = ordered((row.cell("audio"), row.cell("speaker")) for row in map(_Row, spool))
    return any(one[0] == other[0] and one != other for one, other in pairwise(rows))


def _audio(
    row: _Row, finder: AudioFinder, divided: Container[str], share_names: Callable[[], bool]
) -> AudioSource:
    if not (name := row.word("audio")):
        raise UserError("the entry names no audio file")
    start, end, channel = row.time("start"), row.time("end"), parse_channel(row.cell("channel"))
    # A duration alone is not trusted, except that a recording's first segment may omit its 0.
    is_part = start is not None or name in divided
    if is_part and end is None and (duration := row.time("duration")) is not None:
        end = (start or 0.0) + duration
    location, speaker = finder.locate(name), row.cell("speaker")
    # Each speaker's folder may have its own 1.wav.
    if speaker and not (name.startswith("/") or os.path.exists(location)) and share_names():
        location = finder.find(f"{speaker}/{name}") or location
    return AudioSource(location, start or 0.0, None if end == -1 else end, channel)
