"""What a clip's text file, or a list of transcripts, holds besides the words."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.datadir.plain_text import most, require_plain_text
from speechlm.formats.datadir.tables import strict_table
from speechlm.formats.listing import AUDIO_SUFFIXES, clip_name
from speechlm.formats.readers.subtitles import holds_cues, plain_text, seconds_of
from speechlm.text_files import read_lines

ESCAPED_CELL = re.compile(r'"[^"]*+(""[^"]*+)++"')
"""As CSV has a text with quotes of its own."""

_TIMED = re.compile(
    r"\s*[\[(]?\d{1,2}:\d\d\b"
    r"|.{1,40}(\s\s|\t|[\[(])\d{1,2}(:\d\d){1,2}[\])]?:?\s*$"  # After a speaker's name.
    r'|\s*("?\d[\d.,E+]{0,20}"?[\s,;]{1,20}){2}"?[^\W\d]'  # As in HTK's and Festival's alignments.
)
# It begins with its first and last sample, at 16 kHz.
_TIMIT = re.compile(r"\d{1,6} (\d{4,7}) (\D.*)")
_LRS = re.compile(r"Text:\s(.*)\nConf:\s")
_NAME = re.compile(r"\s*\[?([^\W\d][\w.'-]{0,30}(?: \w[\w.'-]{0,30}){0,2})\]?:(?:\s|$)")
_NUMBERED_SPEAKER = re.compile(r"speaker[ _]\d+", re.IGNORECASE)
_LINES_TO_TELL_BY = 100
_FILE = rf"[^|\t]{{1,255}}?(?i:{'|'.join(map(re.escape, AUDIO_SUFFIXES))})"
_SIGNS = r"\s*\|\s*", r"\s*[:=](?:\s+|$)", r"\s+[-\u2013\u2014](?:\s+|$)"
_AFTER_NAME = re.compile("|".join((*_SIGNS, r"\s+")))
# How a list's lines begin. Only a name with its suffix can be told to hold spaces.
_BAR, *_, _COMMA = _BEGINNINGS = [
    *(re.compile(rf"({_FILE}|\S+?){sign}") for sign in _SIGNS),
    re.compile(rf"({_FILE})(?:\s+|$)"),
    re.compile(rf"({_FILE}|\S+?)[,;]"),
]
_FIRST_WORD = re.compile(r"(\S+)\s*")


def words_in(path: Path, text: str) -> str:
    """Of the file `path`, without LRS2's and LRS3's labels, speakers' names or its clip's name."""
    if holds_cues(path, text):
        return plain_text(path, text)
    if lrs := _LRS.match(text):
        return lrs[1]
    _refuse_markup(path, text)
    text = _without_speakers(text)
    first, *rest = _AFTER_NAME.split(text.lstrip(), 1)
    # A name such as 7, B52 or forward may be the first word that is said.
    is_id = len(first) > 5 and any(map(str.isdigit, first))
    is_name = first.lower().endswith(AUDIO_SUFFIXES) or is_id
    return rest[0] if any(rest) and is_name and clip_name(first) == clip_name(path.stem) else text


def _without_speakers(text: str) -> str:
    """An interview has a name before most lines, and one comes again. Other colons are said."""
    lines = list(filter(str.strip, text.split("\n")))
    names = {
        number: name
        for number, name in enumerate(map(_NAME.match, lines))
        if name and not any(word[0].islower() for word in name[1].split())
    }
    people = {name[1] for name in names.values()}
    take_turns = len(people) < len(names) >= 0.75 * len(lines)
    if not (take_turns or (people and all(map(_NUMBERED_SPEAKER.fullmatch, people)))):
        return text
    return "\n".join(line[names[n].end() :] if n in names else line for n, line in enumerate(lines))


def _refuse_markup(path: Path, text: str) -> None:
    """It would be learnt as words, as would times on a third of the lines."""
    if text.startswith("{\\rtf"):
        raise UserError(f"the transcript is RTF ({path}; save it as plain text)")
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    timed = [number for number, line in lines.items() if _TIMED.match(line)]
    if len(timed) > 1 and 3 * len(timed) >= len(lines):
        raise UserError(
            f"the transcript has times that are not read ({path}:{timed[0]}; remove them, or "
            "save it as .srt, .vtt or Audacity's labels)"
        )


def without_sample_numbers(text: str, clip: str) -> str:
    timit = _TIMIT.fullmatch(text.strip())
    is_length = timit and math.isclose(int(timit[1]) / 16000, seconds_of(clip), rel_tol=0.2)
    return timit[2] if timit and is_length else text


def read_list(path: Path) -> Mapping[str, str]:
    """Lines of a clip's name and its words. A sign that most have between the two is no word."""
    head = [line for _, line in islice(read_lines(path), _LINES_TO_TELL_BY)]
    usual = (one for one in _BEGINNINGS if most(map(one.match, head)))
    beginning = next(usual, _FIRST_WORD)
    lines = strict_table(path, _rows(path, beginning))
    require_plain_text(path, lines)
    if beginning is _BAR and most("|" in line for line in lines.values()):
        raise UserError(
            f"{path} has further columns, which would be taken for words. Keep only each clip's "
            "name and its words, or save it as a .tsv with a header such as audio, text, speaker."
        )
    return lines


def _rows(path: Path, beginning: re.Pattern[str]) -> Iterator[tuple[str, str, int]]:
    for number, line in read_lines(path):
        found = beginning.match(line) or _FIRST_WORD.match(line)
        assert found
        words = line[found.end() :]
        if beginning is _COMMA or ESCAPED_CELL.fullmatch(words):
            raise UserError(
                f"{path}:{number}: this is a table, whose commas or quotes would be taken for "
                "words. End its name with .csv."
            )
        yield found[1], words, number
