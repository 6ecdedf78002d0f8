"""Beam search, for a tokenizer of one stream."""

from collections.abc import Sequence

import numpy as np

from speechlm.generate.hypothesis import Hypothesis, is_loop, length_divisor, new_frames, scored
from speechlm.generate.output import Output, Predict


class Beam:
    """One output's hypotheses."""

    def __init__(self, output: Output) -> None:
        self._bounds, self._search, self._end = output.bounds, output.search, output.head.end
        self._prefixes, self._scores = np.empty((1, 0), np.int64), np.zeros(1)
        self._finished: list[Hypothesis] = []
        self._willing: list[Hypothesis] = []
        """The best of those for which the end was the likeliest token."""
        self._overrun: tuple[float, Hypothesis] | None = None
        """The best prefix that its limit stopped, with its score before the end was forced."""
        self._is_exhaustive = True

    @staticmethod
    def step(beams: Sequence["Beam"], predict: Predict) -> list[tuple[list[int], list]]:
        """For each, the parents and the cells of the hypotheses that go on."""
        rows, grown = predict(None)[:, 0].cpu().numpy(), []
        for beam in beams:
            own, rows = rows[: len(beam._scores)], rows[len(beam._scores) :]
            grown.append((beam._grow(own).tolist(), beam._prefixes[:, -1:].tolist()))
        return grown

    def certain(self) -> np.ndarray:
        """What all that can still be among the results begin with."""
        ended = [*self._finished, *self._willing, *(self._overrun or ())[1:]]
        rivals = [*self._prefixes, *(one.tokens[:, 0] for one in ended)]
        starts = np.array([one[: min(map(len, rivals))] for one in rivals])
        return starts[0, np.logical_and.accumulate((starts == starts[0]).all(axis=0)), None]

    def results(self) -> list[Hypothesis]:
        if self._overrun is None:
            return self._finished
        promise, cut = self._overrun
        if self._finished and self._finished[0].score >= promise:
            return self._finished
        # What lost to it is mostly its own beginnings, which would pass for whole answers.
        is_runaway = not self._bounds.cramped or is_loop(cut.tokens)
        ranked = [*self._willing, cut] if is_runaway else [cut, *self._willing]
        return ranked[: self._search.nbest]

    def _grow(self, log_probs: np.ndarray) -> np.ndarray:
        """Extend the prefixes by one token, and return the parent of each that is kept."""
        bounds, search = self._bounds, self._search
        length = self._prefixes.shape[1]
        totals = self._scores[:, None] + log_probs
        if length < len(bounds.given):
            totals[:, np.arange(self._end + 1) != bounds.given[length, 0]] = -np.inf
        elif length >= bounds.min_frames:
            self._finish(totals)

        growing, floor = totals[:, : self._end], np.full(len(totals), -np.inf)
        if len(self._finished) == search.nbest:
            # A log-probability only falls, so the most flattering length bounds a prefix's score.
            # That bound is loose and would run every beam to its limit. So once the search is
            # no longer exhaustive anyway, a prefix must be competitive at the length it has.
            floor[:] = self._finished[-1].score
            longest = [bounds.max_frames + 1] if self._is_exhaustive else []
            for number, prefix in enumerate(self._prefixes if search.length_penalty else ()):
                lengths = new_frames(prefix) + 2, *longest
                floor[number] *= max(n**search.length_penalty for n in lengths)
        rivals = np.flatnonzero(growing > floor[:, None])
        scores = growing.ravel()[rivals]
        if len(rivals) > search.beam_size:
            best = np.argpartition(-scores, search.beam_size - 1)[: search.beam_size]
            rivals, scores, self._is_exhaustive = rivals[best], scores[best], False
        parents, tokens = np.divmod(rivals, self._end)
        self._prefixes = np.concatenate([self._prefixes[parents], tokens[:, None]], axis=1)
        self._scores = scores
        return parents

    def _finish(self, totals: np.ndarray) -> None:
        """Consider ending each prefix here, and let none grow past its limit."""
        bounds, search = self._bounds, self._search
        willing = (totals.argmax(axis=1) == self._end) | (bounds.min_frames == bounds.max_frames)
        ends = zip(self._prefixes[..., None], totals[:, -1].tolist(), willing.tolist(), strict=True)
        for number, (tokens, log_prob, is_willing) in enumerate(ends):
            if stops := bounds.stops(tokens):
                totals[number] = -np.inf
            found = scored(tokens, log_prob, stops and not is_willing, search)
            if found.cut_off:
                promise = self._scores[number] / length_divisor(tokens, search)
                if self._overrun is None or promise > self._overrun[0]:
                    self._overrun = promise, found
                continue
            for best in (self._finished, self._willing) if is_willing else (self._finished,):
                if len(best) < search.nbest or found.score > best[-1].score:
                    best[:] = sorted([*best, found], key=lambda one: -one.score)[: search.nbest]
