"""Sequences laid end to end in one row, with no padding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from speechlm.sequence.builder import TokenSequence
from speechlm.sequence.vocabulary import PAD, Vocabulary

# Each sequence with its first row.
Placed = Sequence[tuple[int, TokenSequence]]


@dataclass(frozen=True)
class Clips:
    """One tokenizer's continuous frames, clip after clip."""

    values: Tensor
    lengths: list[int]
    rows: Tensor
    """Where each frame goes in the sequence; empty if they take no rows."""
    seeds: list[int]
    """Of each clip's dropout."""


@dataclass(frozen=True)
class Inputs:
    """The ids of all rows in one flat tensor, since rows differ in their number of streams."""

    ids: Tensor
    scales: Tensor
    """One for each id: 0 for PAD, else such that a row's sum is the size of one embedding."""
    offsets: Tensor
    """Where each row starts in `ids`."""
    positions: Tensor
    """Each row's place in its own sequence."""
    clips: dict[str, Clips] = field(default_factory=dict)

    def with_empty_rows(self, count: int) -> "Inputs":
        offsets = pad(self.offsets, (0, count), value=len(self.ids))
        return replace(self, offsets=offsets, positions=pad(self.positions, (0, count)))


@dataclass(frozen=True)
class Labels:
    """What one tokenizer's head predicts."""

    rows: Tensor
    cells: Tensor
    """(rows, streams), EMPTY where there is no loss."""
    owners: Tensor
    """The sequence that each row belongs to."""
    weights: Tensor
    """Of each row's loss."""
    auxiliary: Tensor
    """Whether the row is logged apart."""


@dataclass(frozen=True)
class Transcripts:
    """CTC's work: for each sequence that has a transcript, its rows and its classes."""

    rows: Tensor
    row_counts: Tensor
    classes: Tensor
    class_counts: Tensor
    owners: Tensor
    weight: float


@dataclass(frozen=True)
class Packed:
    inputs: Inputs
    lengths: list[int]
    labels: dict[str, Labels]
    """For every predicted tokenizer, even if no sequence has such a target."""
    prefixes: list[int]
    transcripts: Transcripts
    sizes: list[int]
    """`lengths`, with the frames that go to an encoder of their own."""
    seeds: list[int]
    """Of each sequence's dropout."""
    voices: list[np.ndarray | None]


def _widths_and_scales(blocks: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Of each row."""
    widths = np.repeat([block.shape[1] for block in blocks], [len(block) for block in blocks])
    return widths, (widths**-0.5).astype(np.float32)


def pack_rows(blocks: Sequence[np.ndarray], positions: np.ndarray) -> Inputs:
    ids = np.concatenate([block.ravel() for block in blocks])
    widths, scales = _widths_and_scales(blocks)
    scales = scales.repeat(widths) * (ids != PAD)
    tensor = torch.from_numpy
    return Inputs(tensor(ids), tensor(scales), tensor(widths.cumsum() - widths), tensor(positions))


def input_tables(blocks: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The ids and scales of `Inputs` as two tables, with PAD to the right of the narrower rows."""
    widths, scales = _widths_and_scales(blocks)
    ids = np.full((len(widths), widths.max()), PAD)
    ids[np.arange(ids.shape[1]) < widths[:, None]] = np.concatenate(blocks, axis=None)
    return ids, scales[:, None] * (ids != PAD)


def pack(
    sequences: Sequence[TokenSequence], vocabulary: Vocabulary, seeds: Sequence[int] = ()
) -> Packed:
    seeds = list(seeds) or [0] * len(sequences)
    lengths = [sequence.length for sequence in sequences]
    starts = np.cumsum(lengths) - lengths
    blocks = [block for sequence in sequences for block in sequence.blocks]
    inputs = pack_rows(blocks, np.arange(sum(lengths)) - starts.repeat(lengths))
    placed = list(zip(starts.tolist(), sequences, strict=True))
    spaces = vocabulary.spaces
    clips = {n: _clips(n, s.streams, placed, seeds) for n, s in spaces.items() if s.continuous}
    return Packed(
        replace(inputs, clips=clips),
        lengths,
        {name: _labels(name, spaces[name].streams, placed) for name in vocabulary.predicted},
        [sequence.prefix for sequence in sequences],
        _transcripts(placed),
        [
            length + sum(len(one.values) for one in sequence.features if one.first_row is None)
            for length, sequence in zip(lengths, sequences, strict=True)
        ],
        seeds,
        [sequence.voice for sequence in sequences],
    )


def _join(arrays: Iterable[np.ndarray], *shape: int) -> Tensor:
    return torch.from_numpy(np.concatenate([np.empty((0, *shape), np.int64), *arrays]))


def _labels(name: str, streams: int, placed: Placed) -> Labels:
    mine = [
        (owner, start + target.first_row, target)
        for owner, (start, sequence) in enumerate(placed)
        for target in sequence.targets
        if target.tokenizer == name
    ]
    counts = np.array([len(target.cells) for *_, target in mine], np.int64)
    auxiliary = np.array([target.auxiliary_weight for *_, target in mine], np.float32).repeat(
        counts
    )
    return Labels(
        _join(np.arange(first, first + len(target.cells)) for _, first, target in mine),
        _join((target.cells for *_, target in mine), streams),
        torch.from_numpy(np.array([owner for owner, *_ in mine], np.int64).repeat(counts)),
        torch.from_numpy(np.nan_to_num(auxiliary, nan=1.0)),  # NumPy has made NaN of None.
        torch.from_numpy(~np.isnan(auxiliary)),
    )


def _clips(name: str, width: int, placed: Placed, seeds: list[int]) -> Clips:
    mine = [(start, f) for start, one in placed for f in one.features if f.tokenizer == name]
    # With no clip there is one all the same: under ZeRO, every rank must use every parameter.
    values = [features.values for _, features in mine] or [np.zeros((1, width), np.float32)]
    rows = _join(
        start + features.first_row + np.arange(len(features.values))
        for start, features in mine
        if features.first_row is not None
    )
    own = [
        seed ^ number
        for seed, (_, one) in zip(seeds, placed, strict=True)
        for number, features in enumerate(one.features, 1)
        if features.tokenizer == name
    ]
    return Clips(torch.from_numpy(np.concatenate(values)), list(map(len, values)), rows, own or [0])


def _transcripts(placed: Placed) -> Transcripts:
    rows, classes, owners, weight = [], [], [], 0.0
    for owner, (start, sequence) in enumerate(placed):
        if sequence.transcript is not None:
            rows.append(start + np.arange(sequence.heard.start, sequence.heard.stop))
            classes.append(sequence.transcript.classes)
            owners.append(owner)
            weight = sequence.transcript.weight
    row_counts, class_counts, numbers = (
        torch.tensor(values, dtype=torch.int64)
        for values in (list(map(len, rows)), list(map(len, classes)), owners)
    )
    return Transcripts(_join(rows), row_counts, _join(classes), class_counts, numbers, weight)
