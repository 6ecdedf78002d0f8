"""CSV and TSV files, including Common Voice's and LJSpeech's."""

import csv
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.datadir.messages import content_columns
from speechlm.formats.listing import AUDIO_SUFFIXES
from speechlm.formats.readers.audio_finder import AudioFinder
from speechlm.formats.readers.classes import plain_words
from speechlm.formats.readers.columns import is_prose
from speechlm.formats.readers.field_names import TIMES, how_to_name, match_fields
from speechlm.formats.readers.fields import Cells
from speechlm.formats.readers.times import (
    HOW_TO_CONVERT,
    REFUSED_UNITS,
    UNITS,
    in_milliseconds,
    plain_name,
)
from speechlm.formats.readers.transcript_files import ESCAPED_CELL
from speechlm.text_files import MAX_LINE_CHARACTERS, read_lines, read_raw_lines

logger = logging.getLogger(__name__)

MAX_TITLE_ROWS = 50
_ROWS_TO_TELL_BY = 5000
_DELIMITERS = "\t|;,"
_KEYS = "audio", "id", "speaker"
_AUDIO_NAME = re.compile(rf"\w({'|'.join(map(re.escape, AUDIO_SUFFIXES))})\b", re.IGNORECASE)
_TOTALS = re.compile(r"((grand |sub)?totals?|sum(me)?|gesamt(ergebnis)?)[\d\s.,:]*", re.IGNORECASE)
_HOW_TO_QUOTE = 'Put a cell that holds quotes in quotes and double those, as in "say ""yes""".'

_Header = tuple[str, tuple[str, ...], int]
"""The delimiter, the names of the columns, and the header's line, which is 0 without one."""
_Row = tuple[int, tuple[str, ...], list[Any]]
"""Its line, the names of the columns, and its cells."""


def spreadsheet_rows(path: Path) -> Iterator[Cells]:
    if header := find_header(path) or header_of_labels(path):
        return _Sheet(path, *header).rows()
    if (first := next(read_lines(path), None)) is None:
        return iter(())
    number, line = first
    if any("messages" in content_columns(_split(line[:10_000], one)) for one in _DELIMITERS):
        raise UserError(
            f"{path}:{number}: lists of messages are not read from a CSV or TSV file. Save the "
            "conversations as JSON lines or Parquet; or rename the column, if it holds none."
        )
    raise UserError(
        f"{path}:{number}: not a known manifest ({line[:80]!r}). A CSV or TSV file needs "
        f"a header row with an audio column ({how_to_name('audio')}) and a text column "
        f"({how_to_name('text')}), separated by commas, semicolons, tabs or |. Only a table of "
        "short labels can do without the text."
    )


def keyed_table(path: Path) -> tuple[tuple[str, ...], Iterator[Cells]]:
    """The names and rows of a table whose header has a clip, an id or a speaker; or none."""
    # Further down in any other text, a word such as `key` or `speaker` begins no table.
    headers = list(_possible_headers(list(islice(read_lines(path), 1))))
    with suppress(UserError):  # Its rows will say what is wrong.
        headers = [labels] if (labels := header_of_labels(path)) else headers
    for delimiter, names, number in headers:
        is_split = len(names) > 1 or set(names[0]).isdisjoint(_DELIMITERS)
        if is_split and not match_fields(names).keys().isdisjoint(_KEYS):
            return names, _Sheet(path, delimiter, names, number).rows()
    return (), iter(())


def unnamed_labels(path: Path) -> set[str]:
    """The first texts of a table without a header, if they are short and repeat, as labels do."""
    header = find_header(path)
    if not header or header[1:] != (("audio", "text"), 0):
        return set()
    cells = [_split(line, header[0])[-1] for _, line in islice(read_lines(path), _ROWS_TO_TELL_BY)]
    are_labels = 2 * len(set(cells)) <= len(cells) and not any(map(is_prose, cells))
    return set(map(plain_words, cells)) if are_labels else set()


def _split(line: str, delimiter: str) -> list[str]:
    """Enough to find column names and file names, which hold no quotes of their own."""
    return [cell.strip().strip('"') for cell in line.split(delimiter)]


def _head(path: Path) -> list[tuple[int, str]]:
    """The lines among which a header is looked for."""
    filled = ((number, line) for number, line in read_raw_lines(path) if line.strip())
    return list(islice(filled, MAX_TITLE_ROWS + 1))


def _possible_headers(head: list[tuple[int, str]]) -> Iterator[_Header]:
    """A clip's row further down is none, though it may have a cell such as `wav` or `text`."""
    for place, (number, line) in enumerate(head):
        for delimiter in _DELIMITERS:
            names = tuple(_split(line[:10_000], delimiter))
            if not (place and any(name.lower().endswith(AUDIO_SUFFIXES) for name in names)):
                yield delimiter, names, number


def _cell(cells: list[str], column: int) -> str:
    """A row may be shorter than the header."""
    return cells[column] if column < len(cells) else ""


def _asks(names: tuple[str, ...]) -> bool:
    return "question" in content_columns(names)


def find_header(path: Path) -> _Header | None:
    for delimiter, names, number in _possible_headers(head := _head(path)):
        fields = match_fields(names)
        if "audio" in fields and ("text" in fields or "text_file" in fields or _asks(names)):
            return delimiter, names, number
    line = head[0][1] if head else ""
    for delimiter in _DELIMITERS:
        name, *rest = _split(line, delimiter)
        has_suffix = name.lower().endswith(AUDIO_SUFFIXES)
        if name and rest and (has_suffix or AudioFinder(path).find(name + ".wav")):
            if delimiter == "|" and len(rest) == 2:
                names = _three_columns(path, has_suffix)
                return (delimiter, names, 0) if names else None
            if rest[0].lower().endswith(AUDIO_SUFFIXES):  # Pairs of clips.
                return None
            if len(rest) == 1 or (delimiter in ",;" and f'{delimiter}"' in line):
                return delimiter, ("audio", "text"), 0
    return None


def _three_columns(path: Path, has_suffix: bool) -> tuple[str, ...]:
    """Lists for synthesis have a text in two forms, or a speaker, who says several texts."""
    rows = (_split(line, "|") for _, line in islice(read_lines(path), _ROWS_TO_TELL_BY))
    rests = [row[1:] for row in rows if len(row) == 3]
    pairs = {tuple(map(plain_words, rest)) for rest in rests}
    second, third = (
        len(set(cells)) < 0.8 * len(pairs) and 2 * sum(map(is_prose, cells)) < len(pairs)
        for cells in zip(*pairs, strict=True)
    )
    if third:
        is_speaker = not second and all(re.fullmatch(r"\d*", last) for _, last in rests)
        return ("audio", "text", "speaker") if is_speaker else ()
    if all(re.fullmatch(r"\d+\.\d+", last) for _, last in rests):  # Durations.
        return ()
    if second:
        return "audio", "speaker", "text"
    # LJSpeech's last column spells out numbers and keeps the words. A translation has few of them.
    words = [(word, last) for raw, last in pairs for word in re.findall(r"[^\W\d]+", raw)]
    is_normalised = sum(len(word) if word in last else -len(word) for word, last in words) >= 0
    return ("audio", "raw_text", "text") if is_normalised and not has_suffix else ()


def header_of_labels(path: Path) -> _Header | None:
    """Of a table without transcripts. One with sentences has probably misnamed their column."""
    for delimiter, names, number in _possible_headers(_head(path)):
        at = match_fields(names).get("audio")
        if at and len(names) > 1 and "messages" not in content_columns(names):
            head = islice(read_lines(path), 2 * MAX_TITLE_ROWS)
            rows = [_split(line, delimiter) for below, line in head if below > number]
            others = ([cell for n, cell in enumerate(row) if n not in at] for row in rows)
            sentences = sum(any(len(cell.split()) > 2 for cell in row) for row in others)
            return (delimiter, names, number) if 2 * sentences <= len(rows) else None
    return None


class _Sheet:
    def __init__(self, path: Path, delimiter: str, names: tuple[str, ...], header: int) -> None:
        self._path, self._delimiter, self._names, self._header = path, delimiter, names, header
        self._fields = {field: columns[0] for field, columns in match_fields(names).items()}
        self._key = next(self._fields[field] for field in _KEYS if field in self._fields)
        self._finder = AudioFinder(path)
        self._csv_line = 0
        """Where the row begins that was last read as CSV."""

    def rows(self) -> Iterator[Cells]:
        held: list[_Row] = []
        for row in self._filled_rows():
            if held:
                self._mark_halves(held[0], row)
                yield str(self._path), *held.pop()
            held.append(row)
        yield from ((str(self._path), *row) for row in held)

    def _mark_halves(self, first: _Row, second: _Row) -> None:
        """A line break in a text without quotes leaves two rows. The clip's has half the words."""
        (line, names, start), (next_line, _, rest) = first, second
        text = self._fields.get("text", -1)
        if (next_line, len(start), len(rest)) != (line + 1, text + 1, len(names) - text):
            return
        own, other = (start, rest) if text else (rest, start)
        if self._has_audio(own) and not self._has_audio(other):
            own[text] = UserError(
                f"its transcript seems to be broken over lines {line} and {next_line} "
                "(join them, or delete the one without a clip)"
            )

    def _filled_rows(self) -> Iterator[_Row]:
        for number, line in islice(read_raw_lines(self._path), max(self._header - 1, 0)):
            if _AUDIO_NAME.search(line) and line[0] != "#" and self._is_row(line):
                raise self._error(number, "this row is above the header. Move it below.")
        if self._delimiter == "|":
            self._refuse_padding()
        named = max(column for column, name in enumerate(self._names) if name) + 1
        times = [column for field, column in self._fields.items() if field in TIMES]
        names, width = self._names, 0
        for number, cells, line in self._csv_rows() if self._is_csv() else self._split_rows():
            cells = [cell.strip() for cell in cells]
            is_comment = line.lstrip('" ').startswith("#" if len(cells) < named else "# ")
            if is_comment and not _AUDIO_NAME.search(line):
                continue
            if not any(cells) or tuple(cells) == self._names or line.strip() == "```":
                continue
            if self._is_other_header(cells):
                raise self._error(
                    number, "this header differs from the first. Keep each table in its own file."
                )
            if self._is_totals(cells):
                logger.info(f"{self._path}:{number}: a row of totals is skipped.")
                continue
            if units := self._units_in(cells, times):
                names = self._with_units(number, units)
                logger.info(f"{self._path}:{number}: this row is read as the columns' units.")
                continue
            # A delimiter at the end of every row is harmless; one more in some rows shifts cells.
            width = width or max(len(cells), len(self._names))
            if len(cells) > width or any(cells[named:]):
                raise self._error(
                    number,
                    "the row has more cells than there are column names. Put text that holds "
                    f"{self._delimiter!r} in double quotes, or name every column.",
                )
            for column in times:
                if self._delimiter != "," and column < len(cells) and "." not in cells[column]:
                    cells[column] = cells[column].replace(",", ".")
            yield number, names, cells

    def _refuse_padding(self) -> None:
        """A spreadsheet parts such lines at their commas, and saves as many in each."""
        head = list(islice(read_lines(self._path), _ROWS_TO_TELL_BY))
        for sign in ",;":
            padded = [number for number, line in head if line.endswith(sign)]
            is_even = len({line.count(sign) for _, line in head}) == 1
            if is_even and 2 * len(padded) > len(head) > 2:
                cause = f"a spreadsheet has padded the rows with {sign!r}, which would become text."
                raise self._error(padded[0], f"{cause} Remove those, or use the original file.")

    def _is_other_header(self, cells: list[str]) -> bool:
        """Of tables that were joined with `cat`."""
        if self._names[self._key] not in cells or not self._header:
            return False
        return len(set(cells) & set(self._names) - {""}) > 1 and not self._has_audio(cells)

    def _units_in(self, cells: list[str], times: list[int]) -> dict[int, str]:
        """By column, if this is a row of units."""
        units = {}
        for column in times:
            if unit := plain_name(_cell(cells, column)):
                if unit not in UNITS and unit not in REFUSED_UNITS:
                    return {}
                units[column] = unit
        return {} if units and self._has_audio(cells) else units

    def _with_units(self, line: int, units: dict[int, str]) -> tuple[str, ...]:
        """The names, with `ms` added to times that are in milliseconds."""
        names = list(self._names)
        for column, unit in units.items():
            given = f"{names[column]!r} is given the unit {unit!r}"
            if unit in REFUSED_UNITS:
                raise self._error(line, f"{given}, which is not read. {HOW_TO_CONVERT}.")
            if in_milliseconds(unit) and match_fields((name := f"{names[column]} (ms)",)):
                names[column] = name
            if in_milliseconds(names[column]) != in_milliseconds(unit):
                raise self._error(line, f"{given}, but its name has another. Correct one of them.")
        return tuple(names)

    def _is_totals(self, cells: list[str]) -> bool:
        """A word such as Total, and numbers. But the word may be what was said or asked."""
        if not _TOTALS.fullmatch(" ".join(filter(None, cells))):
            return False
        is_said = "text" in self._fields and _TOTALS.fullmatch(_cell(cells, self._fields["text"]))
        return not (_asks(self._names) or is_said or self._has_audio(cells))

    def _has_audio(self, cells: list[str]) -> bool:
        name = _cell(cells, self._key)
        return bool(name) and self._is_audio(name)

    def _is_csv(self) -> bool:
        """Tabs and | are also used without quoting. Then quotes belong to the transcript."""
        if self._delimiter in ",;":
            return True
        is_escaped, commas = False, set()
        try:
            for _, cells, written in self._csv_rows():
                for column, cell in enumerate(cells if '"' in written else []):
                    if '"' + cell.replace('"', '""') + '"' in written:
                        is_escaped |= column == self._key
                        is_escaped |= any(sign in cell for sign in ('"', "\n", self._delimiter))
                        commas.add("," in cell or ";" in cell)
                    elif '"' in cell:
                        return False
        except UserError:
            return False
        # In a TSV file, Excel also quotes what it would have to in a CSV file.
        is_excel = commas == {True} and self._delimiter == "\t" and "client_id" not in self._names
        return is_escaped or is_excel

    def _csv_rows(self) -> Iterator[tuple[int, list[str], str]]:
        """Each row's first line, its cells, and the row as it is written."""
        written: list[str] = []

        def lines() -> Iterator[str]:
            for _, line in islice(read_raw_lines(self._path), self._header, None):
                written.append(line.rstrip(" \n") + "\n")
                yield written[-1]

        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        reader = csv.reader(lines(), delimiter=self._delimiter, skipinitialspace=True, strict=True)
        self._csv_line = self._header + 1
        try:
            for cells in reader:
                if len(written) > 1 and sum(map(self._is_row, written)) > 1:
                    raise csv.Error("a quote is not closed before the next row")
                yield self._csv_line, cells, "".join(written)
                self._csv_line += len(written)
                written.clear()
        except csv.Error as error:
            remedy = "Shorten or close the cell." if "limit" in str(error) else _HOW_TO_QUOTE
            message = f"the row cannot be read ({error}). {remedy}"
            raise self._error(self._csv_line, message) from error

    def _split_rows(self) -> Iterator[tuple[int, list[str], str]]:
        """One line is one row. It stops at a cell that is quoted as in CSV all the same."""
        for number, line in islice(read_raw_lines(self._path), self._header, None):
            cells = line.split(self._delimiter)
            # Some sentences of Common Voice were submitted with such quotes.
            if '"' in line and "client_id" not in self._names:
                is_broken = line.count('"') % 2 and not self._is_row(line)
                if is_broken or any(ESCAPED_CELL.fullmatch(cell.strip()) for cell in cells):
                    cause = f"this row is quoted as in CSV, but line {self._csv_line} is not."
                    raise self._error(number, f"{cause} {_HOW_TO_QUOTE}")
            yield number, cells, line

    def _is_row(self, line: str) -> bool:
        """Whether a line is a row by itself, rather than a title or a part of a quoted cell."""
        cells, column = _split(line, self._delimiter), self._key
        is_full = len(cells) >= len(self._names)
        if is_full and self._delimiter in "\t|" and cells[column]:
            return True
        # Delimiters in its text shift the audio's column, unless that is counted from the right.
        names = cells[column : column + 1] + ([cells[column - len(self._names)]] if is_full else [])
        return len(cells) > 1 and any(map(self._is_audio, filter(None, names)))

    def _is_audio(self, name: str) -> bool:
        is_file_name = name.lower().endswith(AUDIO_SUFFIXES) and " " not in name
        return is_file_name or self._finder.find(name) is not None

    def _error(self, line: int, message: str) -> UserError:
        return UserError(f"{self._path}:{line}: {message}")
