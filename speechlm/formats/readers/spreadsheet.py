"""CSV and TSV files, including Common Voice's and LJSpeech's."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from speechlm.errors import UserError
from speechlm.formats.listing import AUDIO_SUFFIXES
from speechlm.formats.readers.entries import Entry
from speechlm.formats.readers.fields import (
    AudioFinder,
    entries_of,
    match_fields,
    usual_names,
)
from speechlm.formats.spool import Spool
from speechlm.text_files import MAX_LINE_CHARACTERS, read_lines, read_raw_lines

MAX_TITLE_ROWS = 50
_DELIMITERS = "\t|;,"
_AUDIO_NAME = re.compile(rf"\w({'|'.join(map(re.escape, AUDIO_SUFFIXES))})\b", re.IGNORECASE)

Rows = Iterator[tuple[int, list[str]]]


class Dialect(NamedTuple):
    delimiter: str
    names: tuple[str, ...]
    first_line: int
    """The line after the header."""


def find_dialect(path: Path) -> Dialect | None:
    """The first row that names an audio and a text column; or rows of audio and text."""
    head = [(n, line.rstrip("\n")) for n, line in islice(read_raw_lines(path), MAX_TITLE_ROWS + 1)]
    for number, line in head:
        for delimiter in _DELIMITERS:
            names = tuple(cell.strip().strip('"') for cell in line[:10_000].split(delimiter))
            if {"audio", "text"} <= match_fields(names).keys():
                return Dialect(delimiter, names, number + 1)
    number, line = next(((n, line) for n, line in head if line.strip()), (0, ""))
    finder = AudioFinder(path)
    for delimiter in _DELIMITERS:
        name, *rest = (cell.strip().strip('"') for cell in line.split(delimiter))
        has_suffix = name.lower().endswith(AUDIO_SUFFIXES)
        if not (rest and name and (has_suffix or finder.find(name + ".wav"))):
            continue
        if delimiter == "|" and len(rest) == 2 and not has_suffix:
            return Dialect(delimiter, ("audio", "raw_text", "text"), number)  # LJSpeech
        if len(rest) == 1 or (delimiter in ",;" and f'{delimiter}"' in line):
            return Dialect(delimiter, ("audio", "text"), number)
    return None


def spreadsheet_entries(path: Path) -> Iterator[Entry]:
    dialect = find_dialect(path)
    if dialect is None:
        number, line = next(read_lines(path))
        raise UserError(
            f"{path}:{number}: not a known manifest ({line[:80]!r}). A CSV or TSV file needs a "
            f"header row with an audio column ({usual_names('audio')}) and a text column "
            f"({usual_names('text')}), separated by commas, semicolons, tabs or |."
        )
    is_row = _row_test(path, dialect)
    for number, line in islice(read_raw_lines(path), max(0, dialect.first_line - 2)):
        if _AUDIO_NAME.search(line) and line[0] != "#" and is_row(line):
            raise UserError(f"{path}:{number}: this row is above the header. Move it below.")
    rows = (
        _quoted_rows(path, dialect) if _is_quoted(path, dialect) else _literal_rows(path, dialect)
    )
    records = ((number, dialect.names, cells) for number, cells in _data_rows(path, dialect, rows))
    return entries_of(path, records)


def _lines(path: Path, dialect: Dialect) -> Iterator[tuple[int, str]]:
    return islice(read_raw_lines(path), dialect.first_line - 1, None)


def _literal_rows(path: Path, dialect: Dialect) -> Rows:
    return ((number, line.split(dialect.delimiter)) for number, line in _lines(path, dialect))


def _row_test(path: Path, dialect: Dialect) -> Callable[[str], bool]:
    """Whether a line, taken alone, is a row of the table."""
    finder, column = AudioFinder(path), match_fields(dialect.names)["audio"][0]

    def is_audio(cell: str) -> bool:
        is_name = cell.lower().endswith(AUDIO_SUFFIXES) and " " not in cell
        return is_name or (0 < len(cell) < 4096 and finder.find(cell) is not None)

    def is_row(line: str) -> bool:
        cells = [cell.strip().strip('"') for cell in line.split(dialect.delimiter)]
        is_full = len(cells) >= len(dialect.names)
        return (
            (len(cells) > max(column, 1) and is_audio(cells[column]))
            or (is_full and is_audio(cells[column - len(dialect.names)]))
            or (is_full and dialect.delimiter in "\t|")
        )

    return is_row


def _quoted_rows(path: Path, dialect: Dialect) -> Rows:
    is_row = _row_test(path, dialect)
    own_lines: list[str] = []

    def lines() -> Iterator[str]:
        for _, line in _lines(path, dialect):
            own_lines.append(line)
            yield line.rstrip(" \n") + "\n"

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    reader = csv.reader(lines(), delimiter=dialect.delimiter, skipinitialspace=True, strict=True)
    number = dialect.first_line
    try:
        for cells in reader:
            # A cell may hold line breaks, but a stray quote must not swallow rows.
            if len(own_lines) > 1 and sum(map(is_row, own_lines)) > 1:
                raise csv.Error("a quote is not closed before the next row")
            yield number, cells
            number += len(own_lines)
            own_lines.clear()
    except csv.Error as error:
        if "limit" in str(error):
            raise UserError(
                f"{path}:{number}: a cell that starts here is longer than the limit of "
                f"{MAX_LINE_CHARACTERS:,} characters. Shorten it, or close its quote."
            ) from error
        raise UserError(
            f"{path}:{number}: the row cannot be read ({error}). Put a cell that holds quotes "
            'in quotes and double those inside, as in "say ""yes""", or save the file as TSV.'
        ) from error


def _is_quoted(path: Path, dialect: Dialect) -> bool:
    """Whether quotes wrap cells, as in CSV, or belong to the text, as in Common Voice."""
    if dialect.delimiter in ",;":
        return True
    wrapped = re.compile(r'"([^"]|"")*+"')
    quoted = Spool(
        (column, cell.strip())
        for _, line in _lines(path, dialect)
        if '"' in line
        for column, cell in enumerate(line.split(dialect.delimiter))
        if '"' in cell
    )
    if not any(cell[0] == '"' for _, cell in quoted):
        return False
    try:
        # Counted, so that a later row that cannot be read is noticed too.
        spanning = sum("\n" in "".join(cells) for _, cells in _quoted_rows(path, dialect))
    except UserError:
        return False
    if spanning:
        return True
    if not all(wrapped.fullmatch(cell) for _, cell in quoted):
        return False
    # A program quotes paths too, or doubles quotes, or quotes just the cells with a separator.
    audio_column = match_fields(dialect.names)["audio"][0]
    return any(column == audio_column or '""' in cell for column, cell in quoted) or (
        dialect.delimiter == "\t"
        and "client_id" not in dialect.names
        and all("," in cell or ";" in cell for _, cell in quoted)
    )


def _data_rows(path: Path, dialect: Dialect, rows: Rows) -> Rows:
    fields = match_fields(dialect.names)
    times = [fields[field][0] for field in ("start", "end", "duration") if field in fields]
    named = max(column for column, name in enumerate(dialect.names) if name) + 1
    width = 0
    for number, cells in rows:
        cells = [cell.strip() for cell in cells]
        is_comment = (
            cells
            and cells[0].startswith("#" if len(cells) < named else "# ")
            and not _AUDIO_NAME.search(" ".join(cells))
        )
        if not any(cells) or is_comment or tuple(cells) == dialect.names:
            continue
        # A separator at the end of every row is harmless; one more in some rows shifts cells.
        width = width or max(len(cells), len(dialect.names))
        if len(cells) > width or any(cells[named:]):
            raise UserError(
                f"{path}:{number}: the row has more cells than there are column names. "
                f"Put text that holds {dialect.delimiter!r} in double quotes, or name every column."
            )
        for column in times:
            if dialect.delimiter != "," and column < len(cells) and "." not in cells[column]:
                cells[column] = cells[column].replace(",", ".")
        yield number, cells
