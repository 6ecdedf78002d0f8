"""Greedy search and sampling, over one stream or several."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from speechlm.config import SearchConfig
from speechlm.generate.hypothesis import Hypothesis, scored
from speechlm.generate.output import Output, Predict
from speechlm.sequence.delay import EMPTY, extra_rows, undo_delay
from speechlm.uploading import fetching, on_device


class Sampler:
    """One output's only hypothesis. It has its own generator, so batch mates do not matter."""

    def __init__(self, output: Output) -> None:
        self._output, self._bounds = output, output.bounds
        self._delays = np.array(output.head.delays)
        self._extra_rows = extra_rows(self._delays)
        self._first_free_row = len(output.bounds.given) + max(output.head.delays)
        self._generator = np.random.default_rng(output.seed) if output.search.temperature else None
        self._rows: list[list[int]] = []
        self._frames, self._log_prob, self._cut_off = output.bounds.max_frames, 0.0, False

    @staticmethod
    def step(
        samplers: Sequence["Sampler"],
        predict: Predict,
        meanwhile: Callable[[Tensor], None] | None = None,
    ) -> list[tuple[list[int], list]]:
        """For each, the parents and the cells of the hypotheses that go on: one or none.

        `meanwhile` is given the choices before the host has read them.
        """
        output = samplers[0]._output
        allowed = log_probs = predict(None)
        if early := [number for number, one in enumerate(samplers) if not one._may_end()]:
            allowed = log_probs.clone()
            ends = allowed[:, 0, output.head.end]  # Assigning to an index would wait.
            ends.index_fill_(0, on_device(np.array(early), allowed.device), -torch.inf)
        uniform = None
        if output.search.temperature:
            uniform = on_device(np.stack([one._draw() for one in samplers]), allowed.device).float()
        scores, choices = _choose(allowed, output.search, uniform, 0)
        if choices.shape[1] < len(output.head.delays):  # A depth transformer.
            given = on_device(np.stack([one._given() for one in samplers]), allowed.device)
            for stream in range(1, len(output.head.delays)):
                deeper = predict(choices.where(given[:, :stream] == EMPTY, given[:, :stream]))
                more = deeper, *_choose(deeper, output.search, uniform, stream)
                pairs = zip((log_probs, scores, choices), more, strict=True)
                log_probs, scores, choices = (torch.cat(pair, dim=1) for pair in pairs)
        fetched = fetching(torch.stack([choices.double(), scores.double()]))
        if meanwhile is not None:
            meanwhile(choices)
        read = zip(*fetched().tolist(), strict=True)  # The step's one wait for the device.
        return [
            one._grow(list(map(int, chosen)), values, log_probs, number)
            for number, (one, (chosen, values)) in enumerate(zip(samplers, read, strict=True))
        ]

    def keeps_choices(self) -> bool:
        """Whether its next cells will be the tokens that are chosen, if it goes on at all."""
        row = len(self._rows)
        may_be_stopped = self._extra_rows > 1 and row >= self._bounds.loop_frames
        return self._first_free_row <= row < self._frames and not may_be_stopped

    def certain(self) -> np.ndarray:
        return self._tokens(min(self._frames, max(0, len(self._rows) - self._delays.max())))

    def results(self) -> list[Hypothesis]:
        tokens = self._tokens(self._frames)
        return [scored(tokens, self._log_prob, self._cut_off, self._output.search)]

    def _may_end(self) -> bool:
        return len(self._rows) >= max(self._bounds.min_frames, len(self._bounds.given))

    def _given(self) -> np.ndarray:
        """The next frame of the start that it was given, if any is left."""
        given, row = self._bounds.given, len(self._rows)
        return given[row].astype(np.int64) if row < len(given) else np.full(given.shape[1], EMPTY)

    def _draw(self) -> np.ndarray:
        assert self._generator is not None
        return self._generator.uniform(1e-7, 1, len(self._delays))

    def _tokens(self, frames: int) -> np.ndarray:
        return undo_delay(np.array(self._rows, np.int64), self._delays, frames)

    def _grow(
        self, choices: list[int], scores: list[float], log_probs: Tensor, number: int
    ) -> tuple[list[int], list]:
        bounds, (_, end, delays), row = self._bounds, self._output.head, len(self._rows)
        if row >= bounds.loop_frames and bounds.stops(np.array(self._rows)):
            self._frames = min(self._frames, row)
        if choices[0] == end:
            self._frames = min(self._frames, row)
        elif row == self._frames:
            self._cut_off = bounds.min_frames < bounds.max_frames

        cells = []
        for stream, (delay, choice, score) in enumerate(zip(delays, choices, scores, strict=True)):
            if (frame := row - delay) == self._frames and stream == 0:
                cell = end
            elif not 0 <= frame < self._frames:
                cell = EMPTY
            else:
                cell = int(bounds.given[frame, stream]) if frame < len(bounds.given) else choice
            if cell != EMPTY:
                self._log_prob += (
                    score if cell == choice else log_probs[number, stream, cell].item()
                )
            cells.append(cell)
        self._rows.append(cells)
        return ([0], [cells]) if row + 1 < self._frames + self._extra_rows else ([], [])


def _choose(
    log_probs: Tensor, search: SearchConfig, uniform: Tensor | None, first: int
) -> tuple[Tensor, Tensor]:
    """The scores and the tokens of the streams from `first` on."""
    if uniform is None:
        return log_probs.max(dim=-1)
    choices = _sample(log_probs, search, uniform[:, first : first + log_probs.shape[1]])
    return log_probs.gather(-1, choices[..., None])[..., 0], choices


def _sample(log_probs: Tensor, search: SearchConfig, uniform: Tensor) -> Tensor:
    probs = (log_probs / search.temperature).softmax(dim=-1)
    if search.top_k is not None or search.top_p < 1:
        likeliest = probs.topk(min(search.top_k or probs.shape[-1], probs.shape[-1])).values
        ahead = likeliest.cumsum(dim=-1) - likeliest
        kept = (ahead < search.top_p * likeliest.sum(dim=-1, keepdim=True)).sum(-1, keepdim=True)
        probs = probs * (probs >= likeliest.gather(-1, kept - 1))
    cumulative = probs.cumsum(dim=-1)
    return (cumulative < uniform[..., None] * cumulative[..., -1:]).sum(dim=-1)
