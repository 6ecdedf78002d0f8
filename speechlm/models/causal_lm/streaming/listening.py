"""Live audio in pieces of any size, and its words as they come."""

import numpy as np
import soxr

from speechlm.errors import UserError
from speechlm.formats.audio import to_mono_at
from speechlm.formats.audio.decoding import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from speechlm.formats.transcript import Word
from speechlm.generate.live import LiveRecognizer
from speechlm.models.causal_lm.streaming.streams import Streams, Written
from speechlm.models.causal_lm.streaming.words import Speller
from speechlm.threads import fit_threads
from speechlm.tokenizers.types.log_mel import LogMelTokenizer

MOST_CHANNELS = 64


class FrameRecognizer(LiveRecognizer):
    """It holds only the past that the model can reach."""

    def __init__(
        self, streams: Streams, tokenizer: LogMelTokenizer, speller: Speller, tail: int
    ) -> None:
        """`tail` is the frames of silence that are heard after the audio."""
        self._streams, self._tokenizer = streams, tokenizer
        self._speller, self._tail = speller, tail
        self._waiting = np.zeros(tokenizer.reach, np.float32)
        self._resampler: soxr.ResampleStream | None = None
        self._rate, self._samples, self._is_finished = 0, 0, False

    def feed(self, samples: np.ndarray, rate: int) -> list[Word]:
        if self._is_finished:
            raise UserError("this stream is finished. Start another with listen().")
        if rate not in range(MIN_SAMPLE_RATE, MAX_SAMPLE_RATE + 1):
            raise UserError(f"the sample rate is {rate}; give that of the samples, such as 16000.")
        if self._rate not in (0, rate):
            raise UserError(
                f"the sample rate was {self._rate} and is now {rate}. Start another stream for it."
            )
        mono = _mono(np.asarray(samples))
        if not self._rate and rate != self._tokenizer.sample_rate:
            self._resampler = soxr.ResampleStream(rate, self._tokenizer.sample_rate, 1)
        self._rate, self._samples = rate, self._samples + len(mono)
        return self._hear(self._resampler.resample_chunk(mono) if self._resampler else mono)

    def finish(self) -> list[Word]:
        was_finished, self._is_finished = self._is_finished, True
        if was_finished or not self._samples:
            return []
        rest, hop, reach = np.zeros(0, np.float32), self._tokenizer.hop, self._tokenizer.reach
        words = self._hear(self._resampler.resample_chunk(rest, True)) if self._resampler else []
        silence = reach + -len(self._waiting) % hop + self._tail * hop
        words += self._hear(np.zeros(silence, np.float32))
        return words + self._words(self._streams.unfinished(0))

    def _hear(self, samples: np.ndarray) -> list[Word]:
        """Frame by frame, so that not even the rounding depends on the pieces."""
        fit_threads()
        tokenizer, words = self._tokenizer, []
        waiting, size = np.concatenate([self._waiting, samples]), tokenizer.reach + tokenizer.hop
        while len(waiting) >= size:
            words += self._words(*self._streams.step(tokenizer.encode_next(waiting[:size])))
            waiting = waiting[tokenizer.hop :]
        self._waiting = waiting.copy()  # A view would keep the whole piece.
        return words

    def _words(self, written: Written | None) -> list[Word]:
        return self._speller.words(written, self._samples / self._rate) if written else []


def _mono(samples: np.ndarray) -> np.ndarray:
    """Always the channels' mean: a choice among them would depend on the piece."""
    is_audio = samples.ndim == 1 or (samples.ndim == 2 and 0 < samples.shape[1] <= MOST_CHANNELS)
    if not is_audio or samples.dtype.kind not in "fiu" or not np.isfinite(samples).all():
        raise UserError("audio must be an array of finite (samples,) or (samples, channels).")
    if not samples.size:
        return np.zeros(0, np.float32)
    return to_mono_at(samples.ravel(), 1, 1).reshape(len(samples), -1).mean(axis=1)
