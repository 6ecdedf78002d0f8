"""What a clip's text file, or a list of transcripts, holds besides the words."""

import math
import re
from collections.abc import Mapping
from os.path import basename, splitext
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.datadir.tables import strict_table
from speechlm.formats.readers.subtitles import seconds_of

_TIMED = re.compile(
    r"\s*[\[(]?\d{1,2}:\d\d\b"
    r"|.{1,40}(\s\s|\t|[\[(])\d{1,2}(:\d\d){1,2}[\])]?:?\s*$"  # After a speaker's name.
    r'|\s*("?\d[\d.,E+]{0,20}"?[\s,;]{1,20}){2}"?[^\W\d]'  # As in HTK's and Festival's alignments.
)
# It begins with its first and last sample, at 16 kHz.
_TIMIT = re.compile(r"\d{1,6} (\d{4,7}) (\D.*)")
_LRS = re.compile(r"Text: (.*)\nConf: ")
_TWO_TIMES = re.compile(r"\d+\.\d+\s+\d+\.\d+\s")


def fault_of(path: Path, text: str) -> str:
    """Markup, or times on a third of the lines, would be learnt as words."""
    if text.startswith("{\\rtf"):
        return f"the transcript is RTF ({path}; save it as plain text)"
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    timed = [number for number, line in lines.items() if _TIMED.match(line)]
    if len(timed) > 1 and 3 * len(timed) >= len(lines):
        return (
            f"the transcript has times that are not read ({path}:{timed[0]}; remove them, or "
            "save it as .srt, .vtt or Audacity's labels)"
        )
    return ""


def words_in(text: str, clip: str) -> str:
    """Without what TIMIT, LRS2 and LRS3 put around them, and without the clip's name."""
    if timit := _TIMIT.fullmatch(text.strip()):
        is_length = math.isclose(int(timit[1]) / 16000, seconds_of(clip), rel_tol=0.2)
        return timit[2] if is_length else text
    if lrs := _LRS.match(text):
        return lrs[1]
    first, *rest = text.split(None, 1) or [""]
    stem = splitext(basename(clip))[0]
    # A name such as 7, B52 or forward may be the first word that is said.
    is_id = len(stem) > 5 and any(map(str.isdigit, stem))
    is_name = first == basename(clip) or (first == stem and is_id)
    return rest[0] if is_name and rest else text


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
