"""What a clip's text file, or a list of transcripts, holds besides the words."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.datadir.tables import strict_table
from speechlm.formats.listing import AUDIO_SUFFIXES, clip_name
from speechlm.formats.readers.subtitles import holds_cues, plain_text, seconds_of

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
_TWO_TIMES = re.compile(r"\d+\.\d+\s+\d+\.\d+\s")


def words_in(path: Path, text: str) -> str:
    """Of the file `path`, without LRS2's and LRS3's labels, speakers' names or its clip's name."""
    if holds_cues(path, text):
        return plain_text(path, text)
    if lrs := _LRS.match(text):
        return lrs[1]
    _refuse_markup(path, text)
    text = _without_speakers(text)
    first, *rest = text.split(None, 1) or [""]
    # A name such as 7, B52 or forward may be the first word that is said.
    is_id = len(first) > 5 and any(map(str.isdigit, first))
    is_name = first.lower().endswith(AUDIO_SUFFIXES) or is_id
    return rest[0] if rest and is_name and clip_name(first) == clip_name(path.stem) else text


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
    """Lines of a clip's name and its words."""
    lines = strict_table(path)
    tabs = {line.count("\t") for line in lines.values()}
    if len(lines) > 1 and (
        (len(tabs) == 1 and 0 not in tabs) or all(map(_TWO_TIMES.match, lines.values()))
    ):
        raise UserError(
            f"{path} has further columns, which would be taken for words. Keep only each clip's "
            "name and its words, or save it as a .tsv with a header such as audio, text, speaker."
        )
    return lines
