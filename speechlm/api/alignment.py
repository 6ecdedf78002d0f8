"""Finding a known text in a recording, which may hold more than the text, or less.

The recording is transcribed, and the text is matched with what was heard. That tells roughly where
each word is. The model then places the words exactly, a piece at a time.
"""

import logging
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from speechlm.api.pieces import MARGIN
from speechlm.api.recording import Recording, Span
from speechlm.api.transcription import Transcription
from speechlm.config import DecodeConfig
from speechlm.formats.aligned import Utterance
from speechlm.formats.audio.activity import FRAME_RATE, stretches
from speechlm.formats.matching import Letters, agreement, letters, paired_letters
from speechlm.formats.spans import joined_spans
from speechlm.formats.transcript import Transcript, Word, join_words, split_words
from speechlm.models.decoder import Decoder
from speechlm.progress import Progress
from speechlm.sequence.task import Task

logger = logging.getLogger(__name__)

# In short pieces a model skips less, and a mistake misplaces fewer words.
PAUSE_SECONDS = 0.8
# Of speech, without its pauses. Nobody is faster than the first; the second is a slow pace.
LEAST_LETTER_SECONDS, LETTER_SECONDS = 0.03, 0.15
# So much speech between two words of the text is speech that the text lacks.
UNTRANSCRIBED_SECONDS = 1.0
# So few words may go unheard although they are said.
UNHEARD_WORDS = 2


def find_text(
    decoder: Decoder, task: Task, audio: Any, text: str, config: DecodeConfig, **fields: Any
) -> "Alignment":
    """`audio` and `fields` are as for a `Recording`."""
    spelt = not any(map(str.isdigit, text))
    recording = Recording(decoder, task, audio, PAUSE_SECONDS, spells_numbers=spelt, **fields)
    heard = Transcription(recording, config, timed=True, split=_parts).as_far_as_it_goes()
    return Alignment(recording, heard, text)


def _parts(text: str) -> list[str]:
    """Whisper joins spelt letters with hyphens, however long the pauses between them."""
    return split_words(re.sub(r"(?<=\w-)(?=\w)", " ", text))


class Alignment:
    def __init__(self, recording: Recording, heard: Transcript, text: str) -> None:
        self._recording, self._heard, self._words = recording, heard, split_words(text)
        self._times = _heard_times(self._words, heard.words)
        self._is_said = np.ones(len(self._words), bool)
        for first, last in stretches(np.isnan(self._times[:, 0])):
            self._fill_in(first, last)
        if unsaid := int((~self._is_said).sum()):
            logger.warning(
                f"{unsaid} of the text's {len(self._words)} words were not found in the recording"
            )
        with Progress("Aligning", len(self._words), "words") as progress:
            for numbers, span in list(self._passages()):
                self._place(numbers, span)
                progress.advance(numbers[-1] + 1 - progress.done)
        # What is not said takes no time, where the word before it ends.
        self._times[~self._is_said] = 0
        times = np.minimum(np.maximum.accumulate(self._times.ravel()), recording.seconds)
        self._times = times.reshape(-1, 2).round(3)

    @property
    def transcript(self) -> Transcript:
        pairs = zip(self._words, self._times.tolist(), strict=True)
        words = [Word(word, *times) for word, times in pairs]
        return Transcript(join_words(self._words), words, self._heard.seconds, self._heard.language)

    def utterances(self, longest: float, pause: float) -> Iterator[Utterance]:
        """All of the text, cut at each `pause`, and at lesser ones so as to be no `longer`."""
        heard, margin = self._heard.words, MARGIN / FRAME_RATE
        middles = [(word.start + word.end) / 2 for word in heard]
        said = self._times[self._is_said]
        for run in self._runs(longest - 2 * margin, pause):
            text = join_words(self._words[run.start : run.stop])
            start, end = self._times[run[0], 0], self._times[run[-1], 1]
            if not self._is_said[run[0]]:
                yield Utterance(float(start), float(end), text, 0.0, "")
                continue
            # The margins reach no further than halfway to any other word.
            before, after = bisect_left(middles, start), bisect_right(middles, end)
            ends = [*said[said[:, 0] < start, 1][-1:], *(one.end for one in heard[:before][-1:])]
            starts = [*said[said[:, 1] > end, 0][:1], *(one.start for one in heard[after:][:1])]
            start = max(0, start - margin, *((min(one, start) + start) / 2 for one in ends))
            end = min(
                end + margin, *((max(one, end) + end) / 2 for one in starts), self._heard.seconds
            )
            own = join_words([word.word for word in heard[before:after]])
            yield Utterance(float(start), float(end), text, agreement(text, own), own)

    def _runs(self, longest: float, pause: float) -> Iterator[range]:
        for first, last in pairwise([0, *(np.flatnonzero(np.diff(self._is_said)) + 1), None]):
            numbers = range(len(self._words))[first:last]
            if not self._is_said[first]:
                yield numbers
                continue
            for run in joined_spans(self._times[first:last].tolist(), longest, pause):
                yield numbers[run.start : run.stop]

    def _fill_in(self, first: int, last: int) -> None:
        """Words that were not heard share the speech between their neighbours, if it is enough."""
        start = self._times[first - 1, 1] if first else 0
        end = self._times[last, 0] if last < len(self._words) else self._recording.seconds
        sizes = np.cumsum([0, *(len(letters(word)) + 1 for word in self._words[first:last])])
        spare, is_all = self._recording.spoken(start, end), last - first == len(self._words)
        is_few = last - first <= UNHEARD_WORDS and not is_all
        if not self._recording.pieces or (spare < LEAST_LETTER_SECONDS * sizes[-1] and not is_few):
            self._is_said[first:last] = False
        begin, needed = np.interp(start, *self._recording.clock), LETTER_SECONDS * sizes[-1]
        if spare > needed + UNTRANSCRIBED_SECONDS and not is_all:
            begin, spare = begin + (0 if first else spare - needed), needed
        edges = begin + spare * sizes / sizes[-1]
        inside = np.stack([edges[:-1] + 1e-3, edges[1:] - 1e-3], axis=1)
        self._times[first:last] = np.interp(inside, *self._recording.clock[::-1]).clip(start, end)

    def _passages(self) -> Iterator[tuple[list[int], Span]]:
        """Words that follow each other within one piece, with the audio that holds just them."""
        pieces, said = self._recording.pieces, np.flatnonzero(self._is_said).tolist()
        bounds = [(before[1] + after[0]) / 2 for before, after in pairwise(pieces)]
        for place, own in groupby(said, lambda one: bisect_right(bounds, self._times[one].mean())):
            numbers, (start, end) = list(own), pieces[place]
            edges = [start, *self._times[numbers].ravel().clip(start, end), end]
            gaps = list(zip(edges[::2], edges[1::2], strict=True))
            cuts = [
                n
                for n, gap in enumerate(gaps)
                if self._recording.spoken(*gap) > UNTRANSCRIBED_SECONDS
            ]
            for first, last in pairwise(sorted({0, *cuts, len(numbers)})):
                span = gaps[first][first in cuts], gaps[last][last not in cuts]
                yield numbers[first:last], span

    def _place(self, numbers: list[int], span: Span) -> None:
        """Where each word is one that was heard, the times are right already."""
        known = self._times[numbers]
        first = bisect_left(self._heard.words, known[0, 0], key=lambda word: word.start)
        heard = [word[1:] for word in self._heard.words[first : first + len(numbers)]]
        if np.array_equal(known, heard) or span[1] - span[0] < 2 / FRAME_RATE:
            return
        words = [self._words[number] for number in numbers]
        request = self._recording.request(span)
        request.language = request.language or self._heard.language
        self._times[numbers] = [word[1:] for word in self._recording.timed(span, request, words)]


def _heard_times(words: Sequence[str], heard: Sequence[Word]) -> np.ndarray:
    """(words, 2): of the first and the last of its letters that were heard; NaN if none was."""
    known, other = Letters.of(words), Letters.of([word.word for word in heard])
    pairs = paired_letters(known, other)
    owners, pairs = known.owners[pairs >= 0], pairs[pairs >= 0]
    # A heard word's time is shared evenly among its letters.
    theirs = other.owners[pairs]
    first, last = (np.searchsorted(other.owners, theirs, side) for side in ("left", "right"))
    starts, ends = np.reshape([word[1:] for word in heard], (-1, 2))[theirs].T
    times = np.full((len(words), 2), np.nan)
    for side, extreme in enumerate((np.fmin, np.fmax)):
        share = (pairs + side - first) / (last - first)
        extreme.at(times[:, side], owners, (starts + share * (ends - starts)).round(3))
    return times
