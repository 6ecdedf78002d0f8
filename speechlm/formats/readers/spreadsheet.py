"""CSV and TSV files, including Common Voice's and LJSpeech's."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from speechlm.errors import UserError
from speechlm.formats.corpus import Corpus
from speechlm.formats.readers.entries import corpus_of
from speechlm.formats.readers.fields import (
    AUDIO_SUFFIXES,
    AudioFinder,
    entries_of,
    match_fields,
    usual_names,
)
from speechlm.formats.spool import Spool
from speechlm.text_files import read_lines, read_raw_lines

logger = logging.getLogger(__name__)

MAX_TITLE_ROWS = 50
_DELIMITERS = "\t|;,"
_AUDIO_NAME = re.compile(rf"\w({'|'.join(map(re.escape, AUDIO_SUFFIXES))})\b", re.IGNORECASE)

Rows = Iterator[tuple[int, list[str]]]


class Layout(NamedTuple):
    delimiter: str
    names: tuple[str, ...]
    first_line: int
    """The line after the header."""


def find_layout(path: Path) -> Layout | None:
    """The first row that names an audio and a text column; or rows of audio and text."""
    head = [(n, line.rstrip("\n")) for n, line in islice(read_raw_lines(path), MAX_TITLE_ROWS + 1)]
    for number, line in head:
        for delimiter in _DELIMITERS:
            names = tuple(cell.strip().strip('"') for cell in line[:10_000].split(delimiter))
            if {"audio", "text"} <= match_fields(names).keys():
                return Layout(delimiter, names, number + 1)
    number, line = next(((n, line) for n, line in head if line.strip()), (0, ""))
    finder = AudioFinder(path)
    for delimiter in _DELIMITERS:
        name, *rest = (cell.strip().strip('"') for cell in line.split(delimiter))
        has_suffix = name.lower().endswith(AUDIO_SUFFIXES)
        if not (rest and name and (has_suffix or finder.find(name + ".wav"))):
            continue
        if delimiter == "|" and len(rest) == 2 and not has_suffix:
            return Layout(delimiter, ("audio", "raw_text", "text"), number)  # LJSpeech
        if len(rest) == 1 or (delimiter in ",;" and f'{delimiter}"' in line):
            return Layout(delimiter, ("audio", "text"), number)
    return None


def read_spreadsheet(path: Path) -> Corpus:
    layout = find_layout(path)
    if layout is None:
        number, line = next(read_lines(path))
        raise UserError(
            f"{path}:{number}: not a known manifest ({line[:80]!r}). A CSV or TSV file needs a "
            f"header row with an audio column ({usual_names('audio')}) and a text column "
            f"({usual_names('text')}), separated by commas, semicolons, tabs or |."
        )
    columns = {field: layout.names[at[0]] for field, at in match_fields(layout.names).items()}
    logger.info(
        f"{path}: " + ", ".join(f"{field} from {name!r}" for field, name in columns.items())
    )
    rows = _quoted_rows(path, layout) if _is_quoted(path, layout) else _literal_rows(path, layout)
    records = ((number, layout.names, cells) for number, cells in _data_rows(path, layout, rows))
    return corpus_of(entries_of(path, records), path)


def _lines(path: Path, layout: Layout) -> Iterator[tuple[int, str]]:
    return islice(read_raw_lines(path), layout.first_line - 1, None)


def _literal_rows(path: Path, layout: Layout) -> Rows:
    return ((number, line.split(layout.delimiter)) for number, line in _lines(path, layout))


def _quoted_rows(path: Path, layout: Layout) -> Rows:
    lines = (line.rstrip(" \n") + "\n" for _, line in _lines(path, layout))
    reader = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True, strict=True)
    number = layout.first_line
    try:
        for cells in reader:
            for cell in cells:
                later_lines = cell.partition("\n")[2]
                if later_lines and (_AUDIO_NAME.search(later_lines) or "\t" in later_lines):
                    raise csv.Error("a quote is not closed before the next row")
            yield number, cells
            number = layout.first_line + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}:{number}: the row cannot be read ({error}). Put a cell that holds quotes "
            'in quotes and double those inside, as in "say ""yes""", or save the file as TSV.'
        ) from error


def _is_quoted(path: Path, layout: Layout) -> bool:
    """Whether quotes wrap cells, as in CSV, or belong to the text, as in Common Voice."""
    if layout.delimiter in ",;":
        return True
    wrapped = re.compile(r'"([^"]|"")*+"')
    quoted = Spool(
        (column, cell.strip())
        for _, line in _lines(path, layout)
        if '"' in line
        for column, cell in enumerate(line.split(layout.delimiter))
        if '"' in cell
    )
    if not quoted or any(cell[0] != '"' and cell[-1] != '"' for _, cell in quoted):
        return False
    try:
        # Counted, so that a later row that cannot be read is noticed too.
        spanning = sum("\n" in "".join(cells) for _, cells in _quoted_rows(path, layout))
    except UserError:
        return False
    if spanning:
        return True
    if not all(wrapped.fullmatch(cell) for _, cell in quoted):
        return False
    # A program quotes paths too, or doubles quotes, or quotes just the cells with a separator.
    audio_column = match_fields(layout.names)["audio"][0]
    return any(column == audio_column or '""' in cell for column, cell in quoted) or (
        layout.delimiter == "\t"
        and "client_id" not in layout.names
        and all("," in cell or ";" in cell for _, cell in quoted)
    )


def _data_rows(path: Path, layout: Layout, rows: Rows) -> Rows:
    fields = match_fields(layout.names)
    times = [fields[field][0] for field in ("start", "end", "duration") if field in fields]
    named = max(column for column, name in enumerate(layout.names) if name) + 1
    width = 0
    for number, cells in rows:
        cells = [cell.strip() for cell in cells]
        is_comment = cells and cells[0].startswith("#") and not _AUDIO_NAME.search(" ".join(cells))
        if not any(cells) or is_comment or tuple(cells) == layout.names:
            continue
        # A separator at the end of every row is harmless; one more in some rows shifts cells.
        width = width or max(len(cells), len(layout.names))
        if len(cells) > width or any(cells[named:]):
            raise UserError(
                f"{path}:{number}: the row has more cells than there are column names. "
                f"Put text that holds {layout.delimiter!r} in double quotes, or name every column."
            )
        for column in times:
            if layout.delimiter != "," and column < len(cells) and "." not in cells[column]:
                cells[column] = cells[column].replace(",", ".")
        yield number, cells
