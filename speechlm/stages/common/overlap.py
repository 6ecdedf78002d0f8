"""What a task's training set shares with a validation or test set."""

from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from speechlm.formats.datadir.overlap import (
    COPY_TABLES,
    audio_items,
    conversation_items,
    copy_items,
    has_copies,
    shared_items,
    whole_items,
)
from speechlm.formats.spool import Row, spilling_near
from speechlm.sequence.task import TURN_TABLES, Task
from speechlm.stages.common.stamps import remembered
from speechlm.storage import digest


class Side(NamedTuple):
    task: Task
    folder: Path
    """As stage 2 wrote it."""
    digests: dict[str, str]
    left_out: Collection[str] = ()


class Shared(NamedTuple):
    of_training: dict[str, str]
    """For each training id, a held-out id that it equals."""
    of_held_out: dict[str, str]


def find_shared(training: Side, held_out: Side, cache: Path) -> Shared:
    sides = training, held_out
    all_have_audio = all("wav.scp" in side.digests for side in sides)
    kinds = [_compared_by(side, all_have_audio) for side in sides]
    if (kinds[0][0] == "text") != (kinds[1][0] == "text"):
        return Shared({}, {})
    inputs = [[s.digests[t] for t in tables] for s, (_, tables) in zip(sides, kinds, strict=True)]
    inputs += [[side.digests.get(table, "") for table in COPY_TABLES] for side in sides]
    name = f"shared-{digest([kinds, inputs, sorted(training.left_out)])}.json"

    def find() -> dict[str, dict[str, str]]:
        are_clips = all(kind == "audio" and "wav.scp" in tables for kind, tables in kinds)
        with_copies = are_clips and any(has_copies(side.folder, side.digests) for side in sides)
        items = (_items(side, *kind, with_copies) for side, kind in zip(sides, kinds, strict=True))
        return Shared(*shared_items(*items))._asdict()

    with spilling_near(cache):
        return Shared(**remembered(cache, name, find))


def _compared_by(side: Side, all_have_audio: bool) -> tuple[str, list[str]]:
    """What makes two of a task's items the same, and the tables that tell."""
    parts = [part for part in side.task.parts if part.table in side.digests]
    if side.task.is_dialogue:
        return "turns", [table for table in TURN_TABLES.values() if table in side.digests]
    audio = [part.table for part in parts if part.modality == "audio"]
    if side.task.aligned and "wav.scp" in audio[:-1]:  # One clean clip may have several noises.
        return "audio", ["wav.scp", audio[-1]]
    # A lone transcript such as "nine" is said many times; its recording tells which is meant.
    if "wav.scp" in audio or (len(parts) == 1 and not audio and all_have_audio):
        return "audio", ["wav.scp"]
    if audio:  # The last, since an earlier one may be a voice prompt that many items have.
        return "audio", audio[-1:]
    return "text", sorted(part.table for part in parts)


def _items(side: Side, kind: str, tables: list[str], with_copies: bool) -> Iterator[Row]:
    if kind == "audio":
        items: Iterator[Row] = chain.from_iterable(audio_items(side.folder, one) for one in tables)
    else:
        items = (conversation_items if kind == "turns" else whole_items)(side.folder, tables)
    if with_copies:
        items = chain(items, copy_items(side.folder, side.digests))
    return (item for item in items if item[1] not in side.left_out)
