"""A row holds a frame of audio, and the token that the row before it wrote.

Each row predicts its `Mark`. From a word's start it also predicts that word's next token, which
teaches the model several times as much as the one row that writes it would. With a delay of 2:

    audio      .  f  o  r  .  t  u  .  .  .
    mark       .  .  .  ~  ~  L  .  ~  L  .       PAUSE, WORD, LAST
    predicts            4  4  4     2  2
    is fed                       4        2
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from speechlm.sequence.builder import Features, Segment, Target, Times, TokenSequence, Transcript
from speechlm.sequence.delay import EMPTY
from speechlm.sequence.layouts import Layout
from speechlm.sequence.task import ASSISTANT, USER
from speechlm.sequence.vocabulary import PAD
from speechlm.tokenizers.types.log_mel import SILENCE

# Training writes each word this many rows after it is due, and asks for it in every row between.
# A model that had only ever been on time would lose any word whose moment it let pass.
LATENESS = range(-1, 5)
# The share of fed tokens that are hidden, so that the model listens and does not recite.
HIDDEN_SHARE = 0.3


class Mark(IntEnum):
    PAUSE = 0
    WORD = 1
    """A word is being said."""
    PIECE = 2
    """Write a token; its word goes on."""
    LAST = 3
    """Write the token that ends a word."""


class StreamingLayout(Layout):
    def example(self, task: str, segments: Sequence[Segment], seed: Sequence[int]) -> TokenSequence:
        audio, text = segments
        assert text.times is not None
        generator, tokens = np.random.default_rng([*seed, 3]), text.tokens[:, 0]
        starts, ends = np.rint(text.times.bounds).astype(int).T + text.times.delay
        lateness = generator.choice(LATENESS, len(tokens))

        # Room for the last word, and for every token to push the next one on.
        size = max(len(audio.tokens), ends.max(initial=0) + LATENESS.stop + len(tokens))
        marks, wanted, written = np.full(size, Mark.PAUSE), np.full(size, EMPTY), []
        free, goes_on = 0, False
        for token, start, end, late, is_last in zip(
            tokens, starts, ends, lateness, text.times.is_last, strict=True
        ):
            due = free if goes_on else max(end - 1, free)
            row = due if goes_on else max(due + late, free)
            first = min(max(start, free), due, row)
            marks[first : row + 1], wanted[first : row + 1] = Mark.WORD, token
            marks[due : row + 1] = Mark.LAST if is_last else Mark.PIECE
            written.append(row)
            free, goes_on = row + 1, not is_last

        rows = max(len(audio.tokens), free + 1)
        fed, fed_marks = np.full(rows, EMPTY), np.full(rows, Mark.PAUSE)
        after = np.array(written, int) + 1
        fed[after] = np.where(generator.random(len(tokens)) < HIDDEN_SHARE, EMPTY, tokens)
        fed_marks[after] = np.where(text.times.is_last, Mark.LAST, Mark.PIECE)
        heard = np.pad(
            audio.tokens, [(0, rows - len(audio.tokens)), (0, 0)], constant_values=SILENCE
        )
        return TokenSequence(
            [self.rows(self.vocabulary.task_row(task)[0], fed, fed_marks)],
            [Target("text", 0, wanted[:rows, None])],
            features=(Features(audio.tokenizer, 0, heard),),
            heard=range(rows),
            transcript=Transcript(marks[:rows], 1.0),
        )

    def rows(self, task_ids: np.ndarray, tokens: np.ndarray, marks: np.ndarray) -> np.ndarray:
        """The ids of rows that each follow one with that mark, which wrote that token or EMPTY."""
        vocabulary, of_marks = self.vocabulary, np.full(len(Mark), PAD)
        of_marks[Mark.PIECE] = vocabulary.marker_row(ASSISTANT, "text").item()
        of_marks[Mark.LAST] = vocabulary.rows("text", np.array(vocabulary.end("text"))).item()
        columns = np.broadcast_arrays(task_ids, vocabulary.rows("text", tokens), of_marks[marks])
        return np.stack(columns, axis=1)

    def dummy(self) -> TokenSequence:
        audio = next(name for name, space in self.vocabulary.spaces.items() if space.continuous)
        times = Times(np.array([[0, 1]]), np.array([True]), 0)
        text = self._blank("text", ASSISTANT)._replace(times=times)
        return self.example(self.vocabulary.tasks[0], [self._blank(audio, USER), text], [0])
