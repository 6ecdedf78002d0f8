"""Text and JSON files as people save them: any line ending, a byte-order mark, gzip."""

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from speechlm.errors import UserError

MAX_LINE_CHARACTERS = 16_000_000
MAX_TEXT_CHARACTERS = 1_000_000_000
MAX_NESTING = 100
BAD_GZIP = EOFError, zlib.error, gzip.BadGzipFile

READ_LOG_VARIABLE = "SPEECHLM_READ_LOG"
"""Names a file that gets the absolute path of each input, followed by a NUL."""

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SURROGATE = re.compile("[\ud800-\udfff]")
_outputs: ContextVar[frozenset[str]] = ContextVar("outputs", default=frozenset())


@contextmanager
def refusing_to_read(outputs: Iterable[Path]) -> Iterator[None]:
    """Stop if one of these files, which are about to be replaced, turns out to be an input."""
    token = _outputs.set(frozenset(map(os.path.realpath, outputs)))
    try:
        yield
    finally:
        _outputs.reset(token)


def note_input(path: Path) -> None:
    """Say that a result depends on this file, which may be absent, or on this folder's names."""
    if (outputs := _outputs.get()) and os.path.realpath(path) in outputs:
        raise UserError(
            f"the output overlaps the source: {path} is read, and so is not overwritten. "
            "Name another output folder."
        )
    if log := os.environ.get(READ_LOG_VARIABLE):
        with open(log, "ab") as file:
            file.write(os.fsencode(os.path.abspath(path)) + b"\0")


def read_raw_lines(path: Path, limit: int = MAX_LINE_CHARACTERS) -> Iterator[tuple[int, str]]:
    """Yield every line with its number, unstripped; each ending has become a plain newline."""
    note_input(path)
    number = 0
    try:
        with ExitStack() as stack:
            binary: Any = stack.enter_context(open(path, "rb"))
            if binary.peek(2).startswith(b"\x1f\x8b"):
                binary = stack.enter_context(gzip.open(binary))
            head = binary.peek(4)
            encoding = next((_MARKS[mark] for mark in _MARKS if head.startswith(mark)), "utf-8")
            # Escaping bad bytes, rather than failing on a whole buffer, lets us name their line.
            file = stack.enter_context(io.TextIOWrapper(binary, encoding, "surrogateescape"))
            while line := file.readline(limit + 1):
                number += 1
                if "\0" in line:
                    raise UserError(
                        f"{path}:{number}: this line holds a NUL character, as binary files and "
                        "UTF-16 do. Save the file as plain UTF-8 text."
                    )
                if not line.isascii() and _SURROGATE.search(line):
                    raise UserError(
                        f"{path}:{number}: this line is not UTF-8 text. Save the file as UTF-8."
                    )
                if len(line) > limit and not line.endswith("\n"):
                    raise UserError(
                        f"{path}:{number}: the line is longer than the limit of {limit:,} "
                        "characters. Put one entry on each line."
                    )
                # Files joined with cat have a byte-order mark at the start of each part.
                yield number, line.lstrip("\ufeff")
    except UnicodeError as error:
        raise UserError(f"{path}: the text is damaged ({error}). Save it as UTF-8.") from error
    except BAD_GZIP as error:
        raise UserError(f"{path}: the gzip data is damaged ({error}). Copy it again.") from error
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the line number and stripped content of every line that is not blank."""
    for number, line in read_raw_lines(path):
        if line := line.strip():
            yield number, line


def read_text(path: Path, limit: int = MAX_TEXT_CHARACTERS) -> str:
    text = io.StringIO()
    for _, line in read_raw_lines(path, limit):
        text.write(line)
        if text.tell() > limit:
            raise UserError(f"{path} is longer than the limit of {limit:,} characters.")
    return text.getvalue()


def json_constant(name: str) -> float | None:
    """pandas writes a missing value as NaN, also in a column of text."""
    return None if name == "NaN" else float(name)


def json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A dict alone would drop all but the last value of a key."""
    if len(found := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if value != found[key]:
                raise UserError(f"{key!r:.60} is given twice, with {value!r:.40} first. Keep one.")
    return found


def parse_json(text: str, where: str, make_object: Callable[[list], Any] = json_object) -> Any:
    """Parse JSON. `where` names it in messages: a file, or a file and a line."""
    try:
        value = json.loads(
            text, strict=False, object_pairs_hook=make_object, parse_constant=json_constant
        )
        if text.count("[") + text.count("{") > MAX_NESTING and _depth(value) > MAX_NESTING:
            raise RecursionError
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        near = text[max(0, error.pos - 20) : error.pos + 20]
        raise UserError(
            f"{where}: not valid JSON at {line}column {error.colno}, near {near!r}: {error.msg}. "
            "JSON takes double quotes, no comments and no comma after the last item."
        ) from error
    except ValueError as error:
        raise UserError(f"{where}: not valid JSON: {error}.") from error
    except RecursionError:
        raise UserError(
            f"{where}: the JSON is nested deeper than the limit of {MAX_NESTING} levels."
        ) from None
    if ("\\ud" in text or "\\uD" in text) and _SURROGATE.search(
        json.dumps(value, ensure_ascii=False)
    ):
        raise UserError(f"{where}: a \\u escape holds half a character. Complete or remove it.")
    return value


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
