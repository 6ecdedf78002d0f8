"""Choosing tokens: greedy search, sampling and beam search."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from speechlm.config import SearchConfig
from speechlm.inference.predictor import NextToken
from speechlm.sequence.delay import EMPTY, extra_rows, undo_delay


class Bounds(NamedTuple):
    """What one output must obey."""

    min_frames: int
    max_frames: int
    given: np.ndarray
    """The (frames, streams) tokens that it starts with."""


class Hypothesis(NamedTuple):
    tokens: np.ndarray
    score: float
    """Its log-probability; in beam search, over its length to the power of the penalty."""
    cut_off: bool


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
    may_end_early = shortest < frames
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
        Hypothesis(undo_delay(cells[n], delays, frames[n]), float(scores[n]), bool(cut_off[n]))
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
            return [beam.finished for beam in beams]
        predictor.advance(np.concatenate(parents), np.concatenate(tokens))


class _Beam:
    def __init__(self, bounds: Bounds, search: SearchConfig, end: int) -> None:
        self._bounds, self._search, self._end = bounds, search, end
        self.prefixes, self.scores = np.empty((1, 0), np.int64), np.zeros(1)
        self.finished: list[Hypothesis] = []
        self._is_exhaustive = True

    def grow(self, log_probs: np.ndarray) -> np.ndarray:
        """Extend the prefixes by one token, and return the parent of each that is kept."""
        bounds, search = self._bounds, self._search
        length = self.prefixes.shape[1]
        totals = self.scores[:, None] + log_probs
        if length < len(bounds.given):
            totals[:, np.arange(self._end + 1) != bounds.given[length, 0]] = -np.inf
        elif length >= bounds.min_frames:
            at_limit = length == bounds.max_frames > bounds.min_frames
            for prefix, row in zip(self.prefixes, totals, strict=True):
                score = float(row[self._end] / (length + 1) ** search.length_penalty)
                cut_off = bool(at_limit and row.argmax() != self._end)
                self.finished.append(Hypothesis(prefix[:, None], score, cut_off))
            self.finished = sorted(self.finished, key=lambda found: -found.score)[: search.nbest]

        flat = totals[:, : self._end].ravel()
        best = np.argpartition(-flat, min(search.beam_size, len(flat)) - 1)[: search.beam_size]
        hopeless = -np.inf if length < bounds.max_frames else np.inf
        if len(self.finished) == search.nbest:
            # A log-probability only falls, so the most flattering length bounds a prefix's score.
            # That bound is loose and would run every beam to its limit. So once the search is
            # no longer exhaustive anyway, a prefix must be competitive at the length it has.
            lengths = [length + 2, bounds.max_frames + 1] if self._is_exhaustive else [length + 2]
            divisor = max(n**search.length_penalty for n in lengths)
            hopeless = max(hopeless, self.finished[-1].score * divisor)
        best = best[flat[best] > hopeless]
        self._is_exhaustive &= len(best) == np.count_nonzero(flat > hopeless)
        parents, tokens = np.divmod(best, self._end)
        self.prefixes, self.scores = np.column_stack([self.prefixes[parents], tokens]), flat[best]
        return parents
