"""The outputs that are being written, and the step that gives each one more token."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from speechlm.generate.beam import Beam
from speechlm.generate.hypothesis import Hypothesis
from speechlm.generate.output import Block, Output, Predictor
from speechlm.generate.sampling import Sampler
from speechlm.uploading import on_device


@dataclass
class _Writing:
    output: Output
    search: Any
    kind: int
    """The tokens of one kind are chosen together."""
    sequences: list[list[int]]
    """For each prompt, the predictor's sequence of each hypothesis."""


class Batch:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self._writings: dict[Output, _Writing] = {}
        self._sequences = 0

    @property
    def outputs(self) -> list[Output]:
        return list(self._writings)

    def add(self, outputs: Sequence[Output]) -> Mapping[Output, list[Hypothesis]]:
        """Returns those that need no step."""
        if answered := self.predictor.add(outputs, self.outputs):
            return answered
        kinds = {_kind(one.output): one.kind for one in self._writings.values()}
        for output in outputs:
            search = (Beam if output.search.beam_size > 1 else Sampler)(output)
            kind = kinds.setdefault(_kind(output), max(kinds.values(), default=0) + 1)
            sequences = [[self._sequences + number] for number in range(len(output.prompts))]
            self._writings[output] = _Writing(output, search, kind, sequences)
            self._sequences += len(sequences)
        return {}

    def drop(self, output: Output) -> None:
        """Its sequences go with the next step."""
        self._writings.pop(output, None)

    def step(self) -> dict[Output, list[Hypothesis]]:
        """Returns those that have ended."""
        groups: dict[int, list[_Writing]] = defaultdict(list)
        for writing in self._writings.values():
            groups[writing.kind].append(writing)
        parents: list[int] = []
        blocks: list[Block] = []
        ended, is_ahead = {}, len(groups) == 1 and self._may_run_ahead()
        for group in groups.values():
            searches = [one.search for one in group]
            meanwhile = [partial(self._run_ahead, group)] * is_ahead
            grown = searches[0].step(searches, partial(self._log_probs, group), *meanwhile)
            for writing, (kept, cells) in zip(group, grown, strict=True):
                output = writing.output
                if not kept:
                    found = ended[output] = self._writings.pop(output).search.results()
                    if output.on_tokens:
                        output.on_tokens(found[0].tokens, not found[0].cut_off)
                    continue
                if output.rescorer:
                    output.rescorer.advance(np.array(kept), np.array(cells)[:, 0])
                if output.on_tokens:
                    output.on_tokens(writing.search.certain(), False)
            if rows := [row for _, cells in grown for row in cells]:
                for prompt in range(len(group[0].sequences)):
                    blocks.append((group[0].output.head, np.array(rows)))
                    _renumber(group, prompt, [kept for kept, _ in grown], parents)
        if is_ahead and len(parents) < self._sequences:
            self.predictor.keep(np.array(parents, np.int64))
        elif self._sequences and not is_ahead:
            self.predictor.advance(np.array(parents, np.int64), blocks)
        self._sequences = len(parents)
        return ended

    def _may_run_ahead(self) -> bool:
        searches = (one.search for one in self._writings.values())
        return self.predictor.runs_ahead and all(
            isinstance(search, Sampler) and search.keeps_choices() for search in searches
        )

    def _run_ahead(self, group: list[_Writing], choices: Tensor) -> None:
        """As if all went on, so that the device has work while the host finds out which do."""
        parents: list[int] = []
        for prompt in (prompts := range(len(group[0].sequences))):
            _renumber(group, prompt, [[0]] * len(group), parents)
        blocks = [(group[0].output.head, choices)] * len(prompts)
        self.predictor.advance(np.array(parents, np.int64), blocks)
        self._sequences = len(parents)

    def _log_probs(self, group: list[_Writing], chosen: Tensor | None) -> Tensor:
        first = group[0].output
        by_prompt = zip(*(one.sequences for one in group), strict=True)
        sequences = np.array([number for prompt in by_prompt for own in prompt for number in own])
        asked = first.head, sequences, first.search.guidance
        if chosen is not None:
            return self.predictor.deeper_log_probs(*asked, chosen)
        log_probs = self.predictor.log_probs(*asked)
        if first.rescorer is None:
            return log_probs
        others = [one.output.rescorer.log_probs() for one in group if one.output.rescorer]
        other = on_device(np.concatenate(others)[:, None], log_probs.device)
        joint = (1 - first.search.ctc_weight) * log_probs + first.search.ctc_weight * other
        return joint.masked_fill(log_probs.isinf(), -torch.inf)


def _renumber(
    group: list[_Writing], prompt: int, kept: list[list[int]], parents: list[int]
) -> None:
    """The hypotheses that each keeps take the next sequences. Their old ones join `parents`."""
    for writing, own in zip(group, kept, strict=True):
        parents += [writing.sequences[prompt][number] for number in own]
        writing.sequences[prompt] = list(range(len(parents) - len(own), len(parents)))


def _kind(output: Output) -> tuple:
    return output.head, output.search, output.rescorer is None
