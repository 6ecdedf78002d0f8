"""Transcripts that nobody could say in their clip's time."""

import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path

import regex

from speechlm.formats.datadir.overlap import CLIPS_SUFFIX
from speechlm.formats.datadir.sorted_table import SortedTable
from speechlm.sequence.task import Task
from speechlm.stages.common.stamps import remembered
from speechlm.storage import digest

REASON = "nobody could say the transcript in its clip's time"
# Read speech has about 15 letters and spaces a second.
MOST_LETTERS_A_SECOND = 50
SYLLABLE_LETTERS = 3
SPARE_SECONDS = 0.3  # A tight cut takes a bit of the first and the last sound.

_UNSPOKEN = regex.compile(r"<[^<>]*>|\[[^\[\]]*\]")
_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}'’]*")
_LETTER = regex.compile(r"[\p{L}\p{N}]")
_SYLLABLE = regex.compile(r"[\p{Han}\p{Hangul}\p{Yi}]")
# One for a mora, or for a consonant with or without its vowel.
_SHORT_SYLLABLE = regex.compile(r"[\p{Hiragana}\p{Katakana}\p{Ethiopic}\p{Cherokee}\p{Cans}]")


def least_seconds(text: str) -> float:
    """Counted in letters, not in words, which many scripts do not set apart."""
    text = _UNSPOKEN.sub(" ", unicodedata.normalize("NFC", text))
    # Spaces between Chinese characters are a corpus's convention, and take no time.
    spaces = len(_WORD.findall(_SYLLABLE.sub("", text)))
    letters = len(_LETTER.findall(text)) + len(_SHORT_SYLLABLE.findall(text))
    letters += (SYLLABLE_LETTERS - 1) * len(_SYLLABLE.findall(text))
    return (letters + spaces) / MOST_LETTERS_A_SECOND - SPARE_SECONDS


def spoken_tables(task: Task) -> tuple[str, str] | None:
    """The text and the audio that says it, if the task is recognition or synthesis."""
    texts, clips = ([p.table for p in task.parts if p.modality == m] for m in ("text", "audio"))
    return (texts[-1], clips[-1]) if task.verbatim and texts and clips else None


def find_unsayable(
    task: Task, folder: Path, digests: Mapping[str, str], cache: Path
) -> dict[str, str]:
    """The reason for each such id of a set that stage 2 has written to `folder`."""
    tables = spoken_tables(task)
    if tables is None or not digests.keys() >= set(tables):
        return {}
    rule = MOST_LETTERS_A_SECOND, SYLLABLE_LETTERS, SPARE_SECONDS
    name = f"unsayable-{digest([rule, [digests[table] for table in tables]])}.json"
    return remembered(cache, name, lambda: {"ids": dict(unsayable_in(folder, *tables))})["ids"]


def unsayable_in(folder: Path, text_table: str, audio_table: str) -> Iterator[tuple[str, str]]:
    """Each id with its reason."""
    clips = SortedTable(folder / (audio_table + CLIPS_SUFFIX)).rows()
    clip = next(clips, None)
    for key, text in SortedTable(folder / text_table).rows():
        while clip and clip[0] < key:
            clip = next(clips, None)
        if clip and clip[0] == key:
            first, end, rate = map(int, clip[1].split()[-3:])
            seconds = (end - first) / rate
            may_be = SYLLABLE_LETTERS * len(text) > MOST_LETTERS_A_SECOND * seconds
            if may_be and least_seconds(text) > seconds:
                yield key, f"{REASON} ({len(text)} characters in {seconds:.2f} s)"
