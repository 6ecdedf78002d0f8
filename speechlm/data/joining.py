"""The examples of a streaming task: clips joined in pairs, with pauses, and their words' times."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from speechlm.data.examples import ExampleSet
from speechlm.formats.transcript import Word
from speechlm.sequence.builder import Segment, Times
from speechlm.tokenizers.base import Tokenizer
from speechlm.tokenizers.types.log_mel import SILENCE

# Before this share of the clips comes a pause of up to so many seconds.
PAUSE_SHARE = 0.2
LONGEST_PAUSE = 3.0
# The silence that ends an example lasts so much longer than the delay.
TAIL_FRAMES = 5


class JoinedExamples(ExampleSet):
    """In use, speech follows other speech or a long silence, which no clip alone would show."""

    def __init__(
        self,
        clips: ExampleSet,
        speeds: Sequence[float],
        words: Mapping[str, Sequence[Word]],
        tokenizer: Tokenizer,
        frame_rate: float,
        delay: int,
    ) -> None:
        """`speeds` are those of the indexes of `clips`. A clip with no `words` is left out."""
        vars(self).update(vars(clips))
        self._clips, self._words, self._delay = clips, words, delay
        self._encode = lru_cache(1 << 16)(tokenizer.encode)
        self._rates = (frame_rate / np.array(speeds)).repeat(np.diff(self._firsts))
        generator = np.random.default_rng(0)
        timed = generator.permutation([n for n in range(len(clips)) if clips.id(n) in words])
        # An odd one out goes with the first.
        self._pairs = np.resize(timed, (-(-len(timed) // 2), 2))
        pauses = generator.integers(round(LONGEST_PAUSE * frame_rate), size=self._pairs.shape)
        self._pauses = pauses * (generator.random(pauses.shape) < PAUSE_SHARE)
        self.lengths = (clips.lengths[self._pairs] + self._pauses).sum(axis=1)

    def id(self, example: int) -> str:
        return "+".join(map(self._clips.id, self._pairs[example]))

    def segments(self, example: int) -> list[Segment]:
        frames: list[np.ndarray] = []
        tokens, bounds, is_last = [np.empty((0, 1), np.int64)], [], []
        for clip, pause in zip(self._pairs[example], self._pauses[example], strict=True):
            audio, text = self._clips.segments(clip)
            frames.append(np.pad(audio.tokens, [(pause, 0), (0, 0)], constant_values=SILENCE))
            first = sum(map(len, frames)) - len(audio.tokens)
            for word in self._words[self._clips.id(clip)]:
                tokens.append(pieces := self._encode(word.word))
                own = np.minimum(self._rates[clip] * np.array(word[1:]), len(audio.tokens))
                bounds += [first + own] * len(pieces)
                is_last += [number == len(pieces) for number in range(1, len(pieces) + 1)]
        tail = np.full((self._delay + TAIL_FRAMES, frames[0].shape[1]), SILENCE, np.float32)
        times = Times(np.reshape(bounds, (-1, 2)), np.array(is_last, bool), self._delay)
        return [
            audio._replace(tokens=np.concatenate([*frames, tail])),
            text._replace(tokens=np.concatenate(tokens), times=times),
        ]
