"""Choosing tokens: greedy search, sampling and beam search."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from speechlm.config import SearchConfig
from speechlm.sequence.delay import EMPTY, extra_rows, undo_delay

# A token adds nothing to an output's length if it ends a run of this many that came before.
PHRASE_TOKENS = 8


class NextToken(Protocol):
    """What a search needs of a model."""

    end: int
    delays: np.ndarray

    def log_probs(self) -> Tensor: ...

    def advance(self, parents: np.ndarray, cells: np.ndarray) -> None: ...


class Bounds(NamedTuple):
    """What one output must obey."""

    min_frames: int
    max_frames: int
    given: np.ndarray
    """The (frames, streams) tokens that it starts with."""
    cramped: bool = False
    """A sound answer may need more than `max_frames`. Otherwise only a runaway gets that far."""
    loop_frames: float = math.inf
    """From this length on, a loop is at its limit."""

    def stops(self, tokens: np.ndarray) -> bool:
        length = len(tokens)
        return length >= self.max_frames or (length >= self.loop_frames and is_loop(tokens))


class Hypothesis(NamedTuple):
    tokens: np.ndarray
    score: float
    """See `scored`."""
    cut_off: bool
    log_prob: float = 0.0


def scored(tokens: np.ndarray, log_prob: float, cut_off: bool, search: SearchConfig) -> Hypothesis:
    """Under every search, the score is the log-probability over length to the penalty's power.

    A model grows ever surer of a loop, so neither repeats nor a cut-off output count as length.
    """
    divisor = 1 if cut_off else _divisor(tokens, search)
    return Hypothesis(tokens, float(log_prob / divisor), bool(cut_off), float(log_prob))


def is_loop(tokens: np.ndarray) -> bool:
    return 2 * _new_frames(tokens) <= len(tokens) > 0


def _new_frames(tokens: np.ndarray) -> int:
    starts = range(len(tokens) - PHRASE_TOKENS + 1)
    phrases = {tokens[start : start + PHRASE_TOKENS].tobytes() for start in starts}
    return len(tokens) - len(starts) + len(phrases)


def _divisor(tokens: np.ndarray, search: SearchConfig) -> float:
    return (_new_frames(tokens) + 1) ** search.length_penalty if search.length_penalty else 1


def find(
    predictor: NextToken,
    bounds: Sequence[Bounds],
    search: SearchConfig,
    seeds: Sequence[Sequence[int]],
) -> list[list[Hypothesis]]:
    """Each sequence's hypotheses, best first."""
    if search.beam_size > 1:
        return beam_search(predictor, bounds, search)
    generators = [np.random.default_rng(seed) for seed in seeds]
    return [[found] for found in sample(predictor, bounds, search, generators)]


def sample(
    predictor: NextToken,
    bounds: Sequence[Bounds],
    search: SearchConfig,
    generators: Sequence[np.random.Generator],
) -> list[Hypothesis]:
    """Each sequence draws from its own generator, so its batch mates do not matter."""
    delays, end = predictor.delays, predictor.end
    shortest = np.array([max(bound.min_frames, len(bound.given)) for bound in bounds])
    frames = np.array([bound.max_frames for bound in bounds])
    may_end_early = np.array([bound.min_frames for bound in bounds]) < frames
    loop_frames = np.array([bound.loop_frames for bound in bounds])
    cells = np.full((len(bounds), frames.max() + extra_rows(delays), len(delays)), EMPTY)
    for number, bound in enumerate(bounds):
        rows = np.arange(len(bound.given))[:, None] + delays
        cells[number, rows, np.arange(len(delays))] = bound.given
    scores, cut_off = np.zeros(len(bounds)), np.zeros(len(bounds), bool)

    live = np.arange(len(bounds))
    for row in itertools.count():
        log_probs = predictor.log_probs()
        allowed = log_probs.clone()
        allowed[torch.from_numpy(row < shortest[live]), 0, end] = -torch.inf
        choices = _choose(allowed, search, [generators[number] for number in live.tolist()])
        choices = np.where(cells[live, row] == EMPTY, choices, cells[live, row])

        for number in live[row >= loop_frames[live]]:
            if bounds[number].stops(cells[number, :row]):
                frames[number] = min(frames[number], row)
        wants_end = choices[:, 0] == end
        cut_off[live] |= (row == frames[live]) & ~wants_end & may_end_early[live]
        frames[live] = np.minimum(frames[live], np.where(wants_end, row, frames[live]))
        inside = (row >= delays) & (row - delays < frames[live, None])
        choices = np.where(inside, choices, EMPTY)
        choices[row == frames[live], 0] = end
        cells[live, row] = choices
        index = torch.from_numpy(choices.clip(min=0)).to(log_probs.device)[..., None]
        scores[live] += log_probs.gather(-1, index)[..., 0].cpu().numpy().sum(1, where=choices >= 0)

        going_on = np.flatnonzero(row + 1 < frames[live] + extra_rows(delays))
        if not len(going_on):
            break
        live = live[going_on]
        predictor.advance(going_on, choices[going_on])
    return [
        scored(undo_delay(cells[n], delays, frames[n]), scores[n], cut_off[n], search)
        for n in range(len(bounds))
    ]


def _choose(
    log_probs: Tensor, search: SearchConfig, generators: Sequence[np.random.Generator]
) -> np.ndarray:
    if search.temperature == 0:
        return log_probs.argmax(dim=-1).cpu().numpy()
    probs = (log_probs / search.temperature).softmax(dim=-1)
    if search.top_k is not None or search.top_p < 1:
        likeliest = probs.topk(min(search.top_k or probs.shape[-1], probs.shape[-1])).values
        ahead = likeliest.cumsum(dim=-1) - likeliest
        kept = (ahead < search.top_p * likeliest.sum(dim=-1, keepdim=True)).sum(-1, keepdim=True)
        probs = probs * (probs >= likeliest.gather(-1, kept - 1))
    cumulative = probs.cumsum(dim=-1)
    uniform = np.stack([generator.uniform(1e-7, 1, probs.shape[1]) for generator in generators])
    thresholds = cumulative.new_tensor(uniform)[..., None] * cumulative[..., -1:]
    return (cumulative < thresholds).sum(dim=-1).cpu().numpy()


def beam_search(
    predictor: NextToken, bounds: Sequence[Bounds], search: SearchConfig
) -> list[list[Hypothesis]]:
    """For a tokenizer of one stream: each sequence's `nbest` outputs, best first."""
    beams = [_Beam(bound, search, predictor.end) for bound in bounds]
    while True:
        log_probs = predictor.log_probs()[:, 0].cpu().numpy().astype(np.float64)
        parents, tokens, first = [], [], 0
        for beam in beams:
            if size := len(beam.scores):
                parents.append(first + beam.grow(log_probs[first : first + size]))
                tokens.append(beam.prefixes[:, -1:])
                first += size
        if not any(map(len, parents)):
            return [beam.results() for beam in beams]
        predictor.advance(np.concatenate(parents), np.concatenate(tokens))


class _Beam:
    def __init__(self, bounds: Bounds, search: SearchConfig, end: int) -> None:
        self._bounds, self._search, self._end = bounds, search, end
        self.prefixes, self.scores = np.empty((1, 0), np.int64), np.zeros(1)
        self._finished: list[Hypothesis] = []
        self._willing: list[Hypothesis] = []
        """The best of those for which the end was the likeliest token."""
        self._overrun: tuple[float, Hypothesis] | None = None
        """The best prefix that its limit stopped, with its score before the end was forced."""
        self._is_exhaustive = True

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

    def grow(self, log_probs: np.ndarray) -> np.ndarray:
        """Extend the prefixes by one token, and return the parent of each that is kept."""
        bounds, search = self._bounds, self._search
        length = self.prefixes.shape[1]
        totals = self.scores[:, None] + log_probs
        if length < len(bounds.given):
            totals[:, np.arange(self._end + 1) != bounds.given[length, 0]] = -np.inf
        elif length >= bounds.min_frames:
            for prefix, so_far, row in zip(self.prefixes, self.scores, totals, strict=True):
                self._finish(prefix[:, None], so_far, row)
                if bounds.stops(prefix):
                    row[:] = -np.inf

        growing = totals[:, : self._end]
        if len(self._finished) == search.nbest:
            # A log-probability only falls, so the most flattering length bounds a prefix's score.
            # That bound is loose and would run every beam to its limit. So once the search is
            # no longer exhaustive anyway, a prefix must be competitive at the length it has.
            longest = [bounds.max_frames + 1] if self._is_exhaustive else []
            for prefix, row in zip(self.prefixes, growing, strict=True):
                lengths = _new_frames(prefix) + 2, *longest
                divisor = max(n**search.length_penalty for n in lengths)
                row[row <= self._finished[-1].score * divisor] = -np.inf
        flat = growing.ravel()
        best = np.argpartition(-flat, min(search.beam_size, len(flat)) - 1)[: search.beam_size]
        best = best[flat[best] > -np.inf]
        self._is_exhaustive &= len(best) == np.count_nonzero(flat > -np.inf)
        parents, tokens = np.divmod(best, self._end)
        self.prefixes, self.scores = np.column_stack([self.prefixes[parents], tokens]), flat[best]
        return parents

    def _finish(self, tokens: np.ndarray, so_far: float, totals: np.ndarray) -> None:
        bounds, search = self._bounds, self._search
        is_willing = totals.argmax() == self._end or bounds.min_frames == bounds.max_frames
        cut_off = not is_willing and bounds.stops(tokens)
        found = scored(tokens, totals[self._end], cut_off, search)
        if cut_off:
            promise = so_far / _divisor(tokens, search)
            if self._overrun is None or promise > self._overrun[0]:
                self._overrun = promise, found
            return
        for best in (self._finished, self._willing) if is_willing else (self._finished,):
            best[:] = sorted([*best, found], key=lambda one: -one.score)[: search.nbest]
