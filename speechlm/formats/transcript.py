"""Words with their times, and the subtitles that are made of them. Times are in seconds."""

import html
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

LINE_LETTERS, CUE_SECONDS = 42, 7.0
CUE_PAUSE_SECONDS = 1.0
"""No cue holds so long a pause."""
SHOWN_SECONDS = 1.0
"""A cue stays this long, if the next leaves it the time."""

# Chinese and Japanese have no spaces, so each sign counts as a word, with its punctuation.
_SIGN = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
_WORD = re.compile(rf"[^\w\s]*[{_SIGN}][^\w\s]*|[^\s{_SIGN}]+")
_UNSPACED = re.compile(f"[{_SIGN}\u3000-\u303f\uff00-\uffef]{{2}}")
_SENTENCE_END, _CLAUSE_END = (re.compile(f"[{marks}]\\W*$") for marks in (".?!。？！", ",;:、，"))


class Word(NamedTuple):
    word: str
    """With its punctuation."""
    start: float
    end: float


class Segment(NamedTuple):
    """One cue."""

    start: float
    end: float
    text: str
    words: Sequence[Word]


def split_words(text: str) -> list[str]:
    return _WORD.findall(text)


def ends_sentence(word: str) -> bool:
    return bool(_SENTENCE_END.search(word))


def join_words(words: Sequence[str]) -> str:
    """Of words, or of longer texts."""
    words = [word for word in words if word]
    return "".join(
        word if not before or _UNSPACED.match(before[-1] + word[0]) else f" {word}"
        for before, word in zip(["", *words], words, strict=False)
    )


@dataclass(frozen=True)
class Transcript:
    text: str
    words: Sequence[Word]
    seconds: float
    """The length of the recording."""
    language: str | None = None
    """From a Whisper: the code of the one in which most was said."""

    @cached_property
    def segments(self) -> list[Segment]:
        """Each fits two lines and 7 s, unless a single word does not."""
        return [
            Segment(words[0].start, words[-1].end, _text(words), words)
            for stretch in _between_pauses(self.words)
            for words in _cues(stretch)
        ]

    def to_dict(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "segments": [{"start": s.start, "end": s.end, "text": s.text} for s in self.segments],
            "words": [{"start": w.start, "end": w.end, "word": w.word} for w in self.words],
        }

    def srt(self) -> str:
        # SubRip has no escapes. A word joiner, which is not shown, keeps text from being markup.
        return "".join(
            f"{number}\n{times}\n{re.sub('(<|{|--(?=>))', _unmarked, lines)}\n\n"
            for number, (times, lines) in enumerate(self._shown(","), 1)
        )

    def vtt(self) -> str:
        cues = (f"{times}\n{html.escape(lines, False)}\n\n" for times, lines in self._shown("."))
        return "".join(["WEBVTT\n\n", *cues])

    def _shown(self, point: str) -> Iterator[tuple[str, str]]:
        limits = [*(segment.start for segment in self.segments[1:]), self.seconds]
        for (start, end, _, words), limit in zip(self.segments, limits, strict=False):
            end = max(end, min(start + SHOWN_SECONDS, limit))
            yield f"{_clock(start, point)} --> {_clock(end, point)}", "\n".join(_lines(words))


def _unmarked(mark: re.Match[str]) -> str:
    return f"{mark[0]}\u2060"


def _clock(seconds: float, point: str) -> str:
    minutes, thousandths = divmod(round(seconds * 1000), 60_000)
    whole, part = divmod(thousandths, 1000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{whole:02}{point}{part:03}"


def _text(words: Sequence[Word]) -> str:
    return join_words([word.word for word in words])


def _lines(words: Sequence[Word]) -> tuple[str, ...]:
    """One line, or the two that are most alike in length."""
    if len(text := _text(words)) <= LINE_LETTERS or len(words) == 1:
        return (text,)
    pairs = ((_text(words[:cut]), _text(words[cut:])) for cut in range(1, len(words)))
    return min(pairs, key=lambda pair: max(map(len, pair)))


def _between_pauses(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    first = 0
    for last in range(1, len(words) + 1):
        if last == len(words) or words[last].start - words[last - 1].end >= CUE_PAUSE_SECONDS:
            yield words[first:last]
            first = last


def _cues(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Each is as full as it can be, or ends at a sentence, a clause or a pause."""
    first = 0
    while first < len(words):
        most = first + 1
        while most < len(words) and _fits(words[first : most + 1]):
            most += 1
        if most < len(words):
            # Neither this cue nor what is left is to be a scrap.
            least = first + (most - first + 2) // 3
            ends = range(max(least, min(most, len(words) - 3)), least - 1, -1)
            most = max(ends, key=lambda end: _break(words[end - 1], words[end]))
        yield words[first:most]
        first = most


def _fits(words: Sequence[Word]) -> bool:
    is_brief = words[-1].end - words[0].start <= CUE_SECONDS
    return is_brief and max(map(len, _lines(words))) <= LINE_LETTERS


def _break(before: Word, after: Word) -> float:
    """How good a place it is, in seconds of pause."""
    mark = 1 if ends_sentence(before.word) else 0.3 * bool(_CLAUSE_END.search(before.word))
    return mark + after.start - before.end
