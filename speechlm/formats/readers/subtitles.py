"""Subtitles and labels as transcripts: their cues, merged into segments of a recording."""

import html
import math
import re
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.datadir.tables import Rejection
from speechlm.formats.readers import times
from speechlm.formats.readers.entries import as_id

SUFFIXES = ".srt", ".vtt"
SEGMENT_SECONDS = ContextVar("segment_seconds", default=20.0)
"""Cues are merged up to this length."""
# In a longer gap, something may be said that has no cue.
LONGEST_GAP_SECONDS = 2.0
# Automatic captions show a line once more, for an instant, as it moves up.
INSTANT_SECONDS = 0.05

_TIME = r"(?:(\d{1,4}):)?(\d{1,2}):(\d{1,2})(?:[.,](\d{1,6}))?"
_TIMING = re.compile(rf"{_TIME}\s*-+>\s*{_TIME}(?:\s.*)?")
_MEANT_AS_TIMING = re.compile(r"-?\d+:\S*\s*-+>")
_PRINTED = re.compile(rf"\[({_TIME}\s*-->\s*{_TIME})\](?P<words>.*)")  # By Whisper.
_LABEL = re.compile(r"\d+[.,]\d+\t\d+[.,]\d+(\t|$)")  # Audacity's.
_START = re.compile(rf"WEBVTT|\[?{_TIME}\s*-+>|{_LABEL.pattern}")
_NO_CUE = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)(\s|$)")
_MARKUP = re.compile(r"<rt>[^<]*|</?[a-zA-Z][^<>]*>|<\d[\d:.]*>|\{\\[^{}]*\}|\{/?[biu]\}")
_SPEAKER = re.compile(r"[^\W\d][^:]{0,50}: ")
_SIGNS = re.compile(r"^\s*([-\u2013\u2014]+|>>+)(?!\d)|[♪♫\u2060\u200b\u200e\u200f]")
# Other words in parentheses may have been said.
_SOUNDS = re.compile(
    r"\[[^\[\]]*\]:?|^\([^()]*\)$|(\A|(?<=[.?!…]\s))\([^\W\d]+(\s\w+){0,2}\):?", re.MULTILINE
)


class Cue(NamedTuple):
    start: float
    end: float
    line: int
    lines: list[str]


def holds_cues(path: Path, text: str) -> bool:
    """Subtitles are also saved as .txt."""
    head = map(str.strip, text.lstrip().split("\n", 4)[:4])
    return path.suffix.lower() in SUFFIXES or any(map(_START.match, head))


def read_subtitles(
    path: Path, text: str, clip: str, rejected: list[Rejection]
) -> list[tuple[AudioSource, str]]:
    """Each segment of the recording `clip`, with its text. Unusable cues go to `rejected`."""
    from speechlm.formats.audio.cutting import SEGMENT_TOLERANCE_SECONDS

    def reject(line: int, reason: str) -> None:
        key = as_id(f"{path.name}-line{line}")
        rejected.append(Rejection(key, path.name, f"{reason} ({path}:{line})"))

    cues, seconds = _in_order(path, text), seconds_of(clip)
    if not cues:
        reject(1, "the file holds no cue with words, as `00:00:01,000 --> 00:00:02,500` begins one")
    runs: list[list[Cue]] = [[]]
    for cue in cues:
        if not cue.end > cue.start >= 0:
            reject(cue.line, "the cue's times are unreadable, or it does not end after its start")
        elif cue.start >= seconds or cue.end > seconds + SEGMENT_TOLERANCE_SECONDS:
            reject(cue.line, f"the cue goes past the end of the recording, at {seconds:.1f} s")
        else:
            runs[-1].append(cue._replace(end=min(cue.end, seconds)))
            continue
        runs.append([])  # No segment may hold its speech without its words.
    merged = (cue for run in runs for cue in _merged(run))
    return [(AudioSource(clip, cue.start, cue.end), " ".join(cue.lines)) for cue in merged]


def plain_text(path: Path, text: str) -> str:
    return " ".join(line for cue in _in_order(path, text) for line in cue.lines)


def _in_order(path: Path, text: str) -> list[Cue]:
    """With each word once. One with no usable time takes its place after the cue before it."""
    cues = _without_capital_names(_without_speakers(list(_cues(path, text))))
    for number, cue in enumerate(cues):
        if math.isnan(cue.start):
            cues[number] = cue._replace(start=cues[number - 1].start if number else 0)
    once = {(cue.start, cue.end, *cue.lines): cue for cue in reversed(cues) if cue.lines}
    return _unrolled(sorted(once.values(), key=lambda cue: (cue.start, cue.line)))


def _without_speakers(cues: list[Cue]) -> list[Cue]:
    """Meetings have one before nearly every cue. In other files, a colon is punctuation."""
    names = [_SPEAKER.match(cue.lines[0]) if cue.lines else None for cue in cues]
    if sum(map(bool, names)) < max(2, 0.75 * len(cues)):
        return cues
    return [
        cue._replace(lines=[cue.lines[0][name.end() :], *cue.lines[1:]]) if name else cue
        for cue, name in zip(cues, names, strict=True)
    ]


def _without_capital_names(cues: list[Cue]) -> list[Cue]:
    """Captions for the deaf have `MAN:` here and there. A lone `NASA:` is a word."""

    def spoken(line: str) -> str:
        name = _SPEAKER.match(f"{line} ")
        is_name = name and all(map(str.isupper, filter(str.isalpha, name[0].partition("(")[0])))
        return line[name.end() :] if name and is_name else line

    lines = [line for cue in cues for line in cue.lines]
    in_capitals = sum(spoken(line).isupper() for line in lines)
    if sum(spoken(line) != line for line in lines) < 2 or 3 * in_capitals > len(lines):
        return cues
    return [cue._replace(lines=_tidy(map(spoken, cue.lines))) for cue in cues]


def seconds_of(clip: str) -> float:
    """Without end if it cannot be read, which stage 2 reports."""
    from speechlm.formats.audio.decoding import open_recording

    try:
        with open_recording(clip) as recording:
            frames = recording.seekable_frames or sum(map(len, recording.blocks()))
            return math.floor(1000 * frames / recording.rate) / 1000
    except AudioError:
        return math.inf


def _cues(path: Path, text: str) -> Iterator[Cue]:
    rows = list(enumerate(map(str.strip, text.split("\n")), 1))
    are_labels = any(_LABEL.match(line) for _, line in rows)
    for cue in _labels(rows) if are_labels else _subtitles(rows, path.suffix.lower() == ".vtt"):
        plain = html.unescape(
            _MARKUP.sub("", re.sub(r"(?i)<br ?/?>|\\N", "\n", "\n".join(cue.lines)))
        )
        plain = "\n".join(_tidy(_SIGNS.sub("", line) for line in plain.split("\n")))
        yield cue._replace(lines=_tidy(_SOUNDS.sub("", plain).split("\n")))


def _tidy(lines: Iterable[str]) -> list[str]:
    return [" ".join(line.split()) for line in lines if line.strip()]


def _labels(rows: list[tuple[int, str]]) -> Iterator[Cue]:
    for number, line in rows:
        if line.startswith("\\\t"):  # The frequencies of the label above.
            continue
        cells = line.split("\t")
        try:
            start, end = (times.seconds(one.replace(",", "."), "") or 0 for one in cells[:2])
            yield Cue(round(start, 3), round(end, 3), number, cells[2:])
        except (UserError, ValueError):
            yield Cue(math.nan, math.nan, number, [line])


def _subtitles(rows: list[tuple[int, str]], is_vtt: bool) -> list[Cue]:
    """Blank lines and numbers are often missing or doubled, so the times alone part the cues."""
    cues: list[Cue] = []
    for block in (list(own) for has_text, own in groupby(rows, lambda r: bool(r[1])) if has_text):
        is_vtt = is_vtt or block[0][1].startswith("WEBVTT")
        timings = [n for n, (_, line) in enumerate(block) if _MEANT_AS_TIMING.match(line)]
        if is_vtt and not timings and _NO_CUE.match(block[0][1]):
            continue
        for place, (number, line) in enumerate(block):
            is_name = place + 1 in timings and (not place or line.isdecimal())
            if place in timings:
                cues.append(Cue(*_times(line), number, []))
            elif printed := _PRINTED.fullmatch(line):
                cues.append(Cue(*_times(printed[1]), number, [printed["words"]]))
            elif cues and not is_name and not (len(block) == 1 and line == str(len(cues) + 1)):
                cues[-1].lines.append(line)
    return cues


def _times(line: str) -> tuple[float, float]:
    if not (match := _TIMING.fullmatch(line)):
        return math.nan, math.nan
    start, end = (
        round(3600 * int(hours) + 60 * int(minutes) + float(f"{seconds}.{part}"), 3)
        for hours, minutes, seconds, part in (match.groups("0")[:4], match.groups("0")[4:])
    )
    return start, end


def _unrolled(cues: list[Cue]) -> list[Cue]:
    """Without what each repeats of the one before, if the file does so as a rule.

    In any other file, a repeat is what the speaker said.
    """
    kept = [
        *cues[:1],
        *(after._replace(lines=_new(before, after)) for before, after in pairwise(cues)),
    ]
    lasting = [pair for pair in zip(cues, kept, strict=True) if _lasts(pair[0])][1:]
    rolled = sum(bool(new.lines) and new.lines != cue.lines for cue, new in lasting)
    return [cue for cue in kept if cue.lines] if rolled and 2 * rolled >= len(lasting) else cues


def _new(before: Cue, cue: Cue) -> list[str]:
    """Whole lines are carried over, or else several words, or all that there was."""
    if not cue.start - before.end <= LONGEST_GAP_SECONDS:
        return cue.lines
    most = len(cue.lines) - (len(cue.lines) > 1 and _lasts(cue))
    if count := _overlap(before.lines, cue.lines[:most]):
        return cue.lines[count:]
    old, words = (" ".join(one.lines).split() for one in (before, cue))
    if (count := _overlap(old, words[:-1])) >= min(2, len(old)):
        return [" ".join(words[count:])]
    return cue.lines


def _overlap(before: list[str], after: list[str]) -> int:
    counts = range(min(len(before), len(after)), 0, -1)
    return next((count for count in counts if before[-count:] == after[:count]), 0)


def _lasts(cue: Cue) -> bool:
    return cue.end - cue.start > INSTANT_SECONDS


def _merged(cues: list[Cue]) -> list[Cue]:
    """A cue ends where the next begins, unless that one lies wholly within it."""
    whole: list[Cue] = []
    for cue in cues:
        if whole and (cue.end <= whole[-1].end or cue.start == whole[-1].start):
            whole[-1] = _joined(whole[-1], cue)
            continue
        if whole:
            whole[-1] = whole[-1]._replace(end=min(whole[-1].end, cue.start))
        whole.append(cue)
    merged = whole[:1]
    for cue in whole[1:]:
        is_near = cue.start - merged[-1].end < LONGEST_GAP_SECONDS
        if is_near and round(cue.end - merged[-1].start, 3) <= SEGMENT_SECONDS.get():
            merged[-1] = _joined(merged[-1], cue)
        else:
            merged.append(cue)
    return merged


def _joined(first: Cue, second: Cue) -> Cue:
    return first._replace(end=max(first.end, second.end), lines=first.lines + second.lines)
