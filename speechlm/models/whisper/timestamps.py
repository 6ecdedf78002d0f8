"""Training examples with timestamps, without which a fine-tuned Whisper forgets to write them.

An utterance alone would teach it that a window holds one segment. So a few are joined, with
pauses between them, and each is marked where its speech begins and ends.
"""

import numpy as np

from speechlm.data.examples import ExampleSet
from speechlm.formats.audio.activity import Activity
from speechlm.models.whisper.silence import heard_frames
from speechlm.sequence.builder import Segment
from speechlm.sequence.vocabulary import Vocabulary

MOST_JOINED, LONGEST_PAUSE_FRAMES = 4, 40


def with_timestamps(examples: ExampleSet, vocabulary: Vocabulary, share: float) -> ExampleSet:
    """That share of the examples is each joined with those after it."""
    text, window = vocabulary.spaces["text"], vocabulary.spaces["audio"].max_frames or 0
    has_timestamps = text.specials["notimestamps"] + 1 + window < text.codebook_size
    return _Timed(examples, vocabulary, share) if share and has_timestamps else examples


class _Timed(ExampleSet):
    def __init__(self, examples: ExampleSet, vocabulary: Vocabulary, share: float) -> None:
        vars(self).update(vars(examples))
        self._plain, self._share = examples, share
        text, audio = vocabulary.spaces["text"], vocabulary.spaces["audio"]
        self._zero = text.specials["notimestamps"] + 1
        self._frames, self._room = audio.max_frames or 0, text.max_frames or 0

    def most_positions(self, examples: np.ndarray) -> np.ndarray:
        most = self.lengths[examples]
        for place, example in enumerate(examples.tolist()):
            if drawn := self._draw(example)[0]:
                joined = (self.lengths[drawn] + LONGEST_PAUSE_FRAMES).sum()
                most[place] = max(most[place], min(joined, self._frames + self._room))
        return most

    def _draw(self, example: int) -> tuple[range, np.random.Generator]:
        """The examples to join as far as they fit, and the generator of their pauses."""
        generator = np.random.default_rng(int(example))
        count = 1 + int(generator.integers(MOST_JOINED)) if generator.random() < self._share else 0
        return range(example, min(len(self), example + count)), generator

    def segments(self, example: int) -> list[Segment]:
        from speechlm.tokenizers.whisper_encoder import MEL_OF_SILENCE, MEL_RANGE

        (drawn, generator), own = self._draw(example), self._plain.segments(example)
        frames, room = self._frames, self._room
        mels, tokens, place = [], list[int](), 0
        for number in drawn:
            audio, *language, text = self._plain.segments(number)
            mel, words = audio.tokens, text.tokens[:, 0].tolist()
            is_alike = all(
                map(
                    np.array_equal,
                    (one.tokens for one in language),
                    (one.tokens for one in own[1:-1]),
                )
            )
            if not is_alike or place + len(mel) > frames or len(tokens) + len(words) + 2 > room:
                break
            start, end = self._zero + place + _speech(mel)
            tokens += [start, *words, end]
            pause = min(int(generator.integers(LONGEST_PAUSE_FRAMES)), frames - place - len(mel))
            silence = max(mel.max() - MEL_RANGE, MEL_OF_SILENCE)
            mels.append(np.pad(mel, ((0, pause), (0, 0)), constant_values=silence))
            place += len(mels[-1])
        if not mels:
            return own
        first, last = (
            own[0]._replace(tokens=np.vstack(mels)),
            own[-1]._replace(tokens=np.vstack(tokens)),
        )
        return [first, *own[1:-1], last]


def _speech(mel: np.ndarray) -> np.ndarray:
    """Its first frame, and the one after its last."""
    mel = mel.astype(np.float32)
    found = Activity(heard_frames(mel), mel.max(axis=1)).speech()
    return found.ravel()[[0, -1]] if len(found) else np.array([0, len(mel)])
