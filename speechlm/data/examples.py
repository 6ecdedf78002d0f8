"""The examples of one task on one set: a memory-mapped join of its tables' tokens."""

import bisect
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from speechlm.config import ModelConfig
from speechlm.errors import UserError
from speechlm.formats.datadir.sorted_table import SortedTable
from speechlm.formats.datadir.tables import (
    REJECTED_FILE,
    Rejection,
    read_rejections,
    write_rejections,
)
from speechlm.sequence.builder import Segment, segment_overhead
from speechlm.sequence.task import ASSISTANT, Part, Task
from speechlm.storage import read_versioned, write_json
from speechlm.tokenizers.token_store import TokenStore, encode_ids
from speechlm.tokenizers.token_store.array_file import array_file

FORMAT_VERSION = 1
HEADER = "examples.json"

_SEGMENT = np.dtype([("part", "u1"), ("row", "<i4")])
# A rank makes the index, so its memory must not grow with the set.
_EXAMPLES_AT_ONCE = 1 << 15

Measure = Callable[[list[Segment], int], int]
"""From an example, and its positions without instruction or template, to those with them."""


class _Block(NamedTuple):
    """Some examples, with all their segments in order."""

    ids: np.ndarray
    owners: np.ndarray
    """For each segment, the place of its example in `ids`."""
    segments: np.ndarray


class _Usable(NamedTuple):
    """What the index keeps of a block."""

    ids: np.ndarray
    lengths: np.ndarray
    segment_counts: np.ndarray
    segments: np.ndarray
    length_ratios: dict[str, float]
    rejected: list[Rejection]


def write_examples(
    directory: Path,
    task: Task,
    stores: Mapping[Part, TokenStore],
    turns: SortedTable | None,
    model: ModelConfig,
    limits: Mapping[Part, int | None] | None = None,
    left_out: Collection[str] = (),
    measure: Measure | None = None,
) -> None:
    """Index the utterances that have every part and fit the context, and list the others.

    `turns` is the turns table of a dialogue task. `limits` holds each part's most frames.
    The ids `left_out` are listed elsewhere.
    """
    if turns is None:
        blocks, width = _join_tables(task, stores), stores[task.parts[-1]].ids.itemsize
    else:
        blocks = _join_turns(task, stores, turns)
        width = max((len(dialogue.encode()) for dialogue, _ in turns.rows()), default=1)
    unwanted = encode_ids(left_out)
    ratios, rejected, segments_so_far = [], [], 0
    with (
        array_file(directory / "ids.npy", f"S{width}") as add_ids,
        array_file(directory / "lengths.npy", np.int32) as add_lengths,
        array_file(directory / "starts.npy", np.int64) as add_starts,
        array_file(directory / "segments.npy", _SEGMENT) as add_segments,
    ):
        add_starts(np.zeros(1))
        for block in blocks:
            usable = _select(block, task, stores, model, limits or {}, unwanted, measure)
            add_ids(usable.ids)
            add_lengths(usable.lengths)
            add_starts(segments_so_far + usable.segment_counts.cumsum())
            add_segments(usable.segments)
            segments_so_far += len(usable.segments)
            ratios.append(usable.length_ratios)
            rejected += usable.rejected
    write_rejections(directory / REJECTED_FILE, rejected)
    header = {"format_version": FORMAT_VERSION, "length_ratios": largest_ratios(ratios)}
    write_json(directory / HEADER, header)


def _select(
    block: _Block,
    task: Task,
    stores: Mapping[Part, TokenStore],
    model: ModelConfig,
    limits: Mapping[Part, int | None],
    unwanted: np.ndarray,
    measure: Measure | None,
) -> _Usable:
    ids, owners, segments = block
    frames = np.zeros(len(segments), np.int64)
    rows = np.zeros(len(segments), np.int64)
    is_target = np.zeros(len(segments), bool)
    reasons: dict[int, tuple[str, str]] = {}
    for number, part in enumerate(task.parts):
        mine = segments["part"] == number
        found = mine & (segments["row"] >= 0)
        if store := stores.get(part):
            frames[found] = store.frames[segments["row"][found]]
            overhead = segment_overhead(part.role, store.streams, model.stream_pattern)
            rows[found] = frames[found] + overhead
        is_target[mine] = part.role == ASSISTANT
        # The space between two clips of a turn has no tokens in most tokenizers.
        may_be_empty = task.is_dialogue and part.role != ASSISTANT and part.modality == "text"
        for owner in owners[mine & (~found if may_be_empty else frames == 0)]:
            reasons[owner] = (part.file, f"{task.name} needs a usable, non-empty entry here")
        if limit := limits.get(part):
            why = f"over the {limit} positions of the model behind tokenizers.{part.tokenizer}"
            for owner in owners[mine & (frames > limit)]:
                reasons[owner] = (part.file, why)

    def per_example(values: np.ndarray) -> np.ndarray:
        return np.bincount(owners, values, len(ids)).astype(np.int64)

    lengths = per_example(rows)
    counts = np.bincount(owners, minlength=len(ids))
    table = task.targets[-1].file
    for owner in np.flatnonzero(per_example(is_target) == 0).tolist():
        reasons[owner] = (table, "the assistant has no turn")
    for owner, end in enumerate(counts.cumsum().tolist() if measure else ()):
        if measure and owner not in reasons:
            outline = _outline(task, stores, segments[end - counts[owner] : end])
            try:
                lengths[owner] = measure(outline, int(lengths[owner]))
            except UserError as error:
                reasons[owner] = (table, str(error))
    for owner in np.flatnonzero(lengths > model.max_length).tolist():
        problem = f"{task.name} example of {lengths[owner]} positions; model.max_length is "
        reasons.setdefault(owner, (table, f"{problem}{model.max_length}"))

    kept = ~np.isin(ids, unwanted)
    kept[list(reasons)] = False
    kept_segments = kept[owners]
    rejected = [Rejection(ids[owner].decode(), *reasons[owner]) for owner in sorted(reasons)]

    # How long a target may be for each frame of input before it bounds generation.
    heard = np.concatenate([[0], (frames * ~is_target).cumsum()])
    ratios = frames / np.maximum(heard[:-1] - heard[(counts.cumsum() - counts)[owners]], 1)
    largest = largest_ratios(
        {part.tokenizer: float(ratios[mine].max())}
        for number, part in enumerate(task.parts)
        if (mine := kept_segments & is_target & (segments["part"] == number)).any()
    )
    return _Usable(
        ids[kept], lengths[kept], counts[kept], segments[kept_segments], largest, rejected
    )


def _outline(task: Task, stores: Mapping[Part, TokenStore], entries: np.ndarray) -> list[Segment]:
    """An example's text, and of all else only the number of frames, which spares reading them."""
    segments = []
    for number, row in entries.tolist():
        store = stores[part := task.parts[number]]
        tokens = store.read(row) if part.tokenizer == "text" else np.empty((store.frames[row], 0))
        segments.append(Segment(part.tokenizer, part.role, tokens))
    return segments


def _join_tables(task: Task, stores: Mapping[Part, TokenStore]) -> Iterator[_Block]:
    all_ids = stores[task.parts[-1]].ids
    for start in range(0, len(all_ids), _EXAMPLES_AT_ONCE):
        ids = all_ids[start : start + _EXAMPLES_AT_ONCE]
        segments = np.empty((len(ids), len(task.parts)), _SEGMENT)
        for number, part in enumerate(task.parts):
            segments["part"][:, number], segments["row"][:, number] = number, stores[part].find(ids)
        yield _Block(ids, np.arange(len(ids)).repeat(len(task.parts)), segments.ravel())


def _join_turns(
    task: Task, stores: Mapping[Part, TokenStore], turns: SortedTable
) -> Iterator[_Block]:
    for start in range(0, len(turns), _EXAMPLES_AT_ONCE):
        lines = dict(turns.rows(range(start, min(start + _EXAMPLES_AT_ONCE, len(turns)))))
        owners, numbers, keys = [], [], []
        for owner, (dialogue, line) in enumerate(lines.items()):
            for part, key in task.turns(dialogue, line):
                owners.append(owner)
                numbers.append(task.parts.index(part))
                keys.append(key)
        segments = np.empty(len(keys), _SEGMENT)
        segments["part"], segments["row"] = numbers, -1
        encoded = encode_ids(keys)
        for part, store in stores.items():
            mine = segments["part"] == task.parts.index(part)
            segments["row"][mine] = store.find(encoded[mine])
        yield _Block(encode_ids(lines), np.array(owners, np.int64), segments)


class _Index:
    def __init__(self, directory: Path, stores: Mapping[Part, TokenStore]) -> None:
        self.directory, self.stores = directory, stores
        self.length_ratios = read_versioned(directory / HEADER, FORMAT_VERSION)["length_ratios"]
        self.ids, self.lengths, self.starts, self.segments = (
            np.asarray(np.load(directory / f"{name}.npy", mmap_mode="r"))
            for name in ("ids", "lengths", "starts", "segments")
        )


class ExampleSet:
    """One index after another: the same set may be there at several speeds."""

    def __init__(self, task: Task, indexes: Mapping[Path, Mapping[Part, TokenStore]]) -> None:
        self.task = task
        self._indexes = [_Index(directory, stores) for directory, stores in indexes.items()]
        lengths = [index.lengths for index in self._indexes]
        # One alone stays mapped, so that the ranks of a node share it.
        self.lengths = lengths[0] if len(lengths) == 1 else np.concatenate(lengths)
        self._firsts = [0, *itertools.accumulate(len(index.ids) for index in self._indexes)]
        self.length_ratios = largest_ratios(index.length_ratios for index in self._indexes)
        """For each tokenizer of a target, its most frames for each frame of input."""

    def __len__(self) -> int:
        return len(self.lengths)

    def left_out(self) -> list[Rejection]:
        files = (index.directory / REJECTED_FILE for index in self._indexes)
        return [rejection for file in files for rejection in read_rejections(file)]

    def id(self, example: int) -> str:
        index, row = self._locate(example)
        return index.ids[row].decode()

    def most_positions(self, examples: np.ndarray) -> np.ndarray:
        """As they are loaded, which in a subclass may be longer than `lengths` has them."""
        return self.lengths[examples]

    def segments(self, example: int) -> list[Segment]:
        """Raises UnreadableTokens."""
        index, row = self._locate(example)
        entries = index.segments[index.starts[row] : index.starts[row + 1]].tolist()
        parts = ((self.task.parts[number], entry) for number, entry in entries)
        return [Segment(p.tokenizer, p.role, index.stores[p].read(entry)) for p, entry in parts]

    def _locate(self, example: int) -> tuple[_Index, int]:
        number = bisect.bisect_right(self._firsts, example) - 1
        return self._indexes[number], example - self._firsts[number]


def largest_ratios(all_ratios: Iterable[Mapping[str, float]]) -> dict[str, float]:
    largest: dict[str, float] = {}
    for ratios in all_ratios:
        largest |= {name: max(ratio, largest.get(name, 0)) for name, ratio in ratios.items()}
    return largest
