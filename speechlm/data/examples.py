"""The examples of one task on one set: a memory-mapped join of its tables' tokens."""

import bisect
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from speechlm.config import ModelConfig
from speechlm.formats.tables import REJECTED_FILE, Rejection, read_rejections, write_rejections
from speechlm.formats.token_store import TokenStore, encode_ids
from speechlm.sequence.builder import Segment, segment_overhead
from speechlm.sequence.task import ASSISTANT, Part, Task
from speechlm.storage import read_versioned, write_json

FORMAT_VERSION = 1
HEADER = "examples.json"

_SEGMENT = np.dtype([("part", "u1"), ("row", "<i4")])


def write_examples(
    directory: Path,
    task: Task,
    stores: Mapping[Part, TokenStore],
    turns: Mapping[str, str],
    model: ModelConfig,
    limits: Mapping[Part, int | None] | None = None,
) -> None:
    """Index the utterances that have every part and fit the context, and list the others.

    `turns` is the turns table of a dialogue task. `limits` holds each part's most frames.
    """
    if task.is_dialogue:
        ids, owners, segments = _join_turns(task, stores, turns)
    else:
        ids, owners, segments = _join_tables(task, stores)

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
        for owner in owners[mine & (frames == 0)]:
            reasons[owner] = (part.table, f"{task.name} needs a usable, non-empty entry here")
        if limit := (limits or {}).get(part):
            for owner in owners[mine & (frames > limit)]:
                reasons[owner] = (part.table, f"over the {limit} positions that the model takes")

    def per_example(values: np.ndarray) -> np.ndarray:
        return np.bincount(owners, values, len(ids)).astype(np.int64)

    lengths = per_example(rows)
    table = task.targets[-1].table
    for owner in np.flatnonzero(lengths > model.max_length).tolist():
        problem = f"{task.name} example of {lengths[owner]} positions; model.max_length is "
        reasons.setdefault(owner, (table, f"{problem}{model.max_length}"))
    for owner in np.flatnonzero(per_example(is_target) == 0).tolist():
        reasons[owner] = (table, "the assistant has no turn")

    kept = np.ones(len(ids), bool)
    kept[list(reasons)] = False
    kept_segments = kept[owners]
    counts = per_example(np.ones(len(owners)))[kept]
    np.save(directory / "ids.npy", ids[kept])
    np.save(directory / "lengths.npy", lengths[kept].astype(np.int32))
    np.save(directory / "starts.npy", np.concatenate([[0], counts.cumsum()]))
    np.save(directory / "segments.npy", segments[kept_segments])
    rejected = [Rejection(ids[owner].decode(), *reasons[owner]) for owner in sorted(reasons)]
    write_rejections(directory / REJECTED_FILE, rejected)

    # How long a target may be for each frame of input before it bounds generation.
    heard = np.concatenate([[0], (frames * ~is_target).cumsum()])
    ratios = frames / np.maximum(heard[:-1] - heard[np.searchsorted(owners, owners)], 1)
    largest = largest_ratios(
        {part.tokenizer: float(ratios[mine].max())}
        for number, part in enumerate(task.parts)
        if (mine := kept_segments & is_target & (segments["part"] == number)).any()
    )
    write_json(directory / HEADER, {"format_version": FORMAT_VERSION, "length_ratios": largest})


def _join_tables(
    task: Task, stores: Mapping[Part, TokenStore]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ids; and for all their segments in order, the example's number and the segment."""
    ids = stores[task.parts[-1]].ids
    segments = np.empty((len(ids), len(task.parts)), _SEGMENT)
    for number, part in enumerate(task.parts):
        segments["part"][:, number], segments["row"][:, number] = number, stores[part].find(ids)
    return ids, np.arange(len(ids)).repeat(len(task.parts)), segments.ravel()


def _join_turns(
    task: Task, stores: Mapping[Part, TokenStore], turns: Mapping[str, str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    ids = sorted(turns)
    owners, numbers, keys = [], [], []
    for owner, dialogue in enumerate(ids):
        for part, key in task.turns(dialogue, turns[dialogue]):
            owners.append(owner)
            numbers.append(task.parts.index(part))
            keys.append(key)
    segments = np.empty(len(keys), _SEGMENT)
    segments["part"], segments["row"] = numbers, -1
    encoded = encode_ids(keys)
    for part, store in stores.items():
        mine = segments["part"] == task.parts.index(part)
        segments["row"][mine] = store.find(encoded[mine])
    return encode_ids(ids), np.array(owners, np.int64), segments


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
        self.lengths = np.concatenate([index.lengths for index in self._indexes])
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
