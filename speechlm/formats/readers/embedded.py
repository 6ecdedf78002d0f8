"""From the samples of shards that hold their own audio to the rows of a manifest."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError
from speechlm.formats.audio.archives import open_stored
from speechlm.formats.audio.decoding import open_bytes
from speechlm.formats.audio.locations import shard_of
from speechlm.formats.datadir.messages import content_columns
from speechlm.formats.datadir.tables import warn_of_repeats
from speechlm.formats.disk_table import DiskSet
from speechlm.formats.readers.columns import as_text
from speechlm.formats.readers.entries import as_id
from speechlm.formats.readers.field_names import column_of, free_name, match_fields
from speechlm.formats.readers.fields import Cells
from speechlm.formats.spool import Row, Spool, key_of, ordered, with_shared_key
from speechlm.storage import digest

# The audio in a shard has been cut already: these say where it came from.
_OF_THE_SOURCE = "start", "end", "channel"
_LFS_POINTER = b"version https://git-lfs"

Kind = Literal["samples", "conversations", "audio", "archive", "damaged"]
"""Of a shard."""


class Sample(NamedTuple):
    shard: str
    position: int
    audio: str | UserError
    """Its location, or why it has none."""
    cells: dict[str, Any]
    names: tuple[str, ...]
    """What could be its id, if no column is."""
    is_cut: bool = True
    """False if it names a recording, of which its times choose a part."""


def lost(shard: Path, cost: str) -> AudioError:
    with open_bytes(str(shard)) as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return AudioError(f"the shard is only Git LFS's pointer ({shard}; run `git lfs pull`)")
    return AudioError(f"the shard is damaged or cut off ({shard}; lost: {cost}; fetch it again)")


def is_conversation(names: tuple[str, ...], has_clip: bool) -> bool:
    """By a sample's fields. As in JSON, one question about one clip is an ordinary sample."""
    fields = content_columns(names)
    if not fields or (has_clip and "text" in match_fields(names)):
        return False
    return not has_clip or "messages" in fields or "history" in fields


def rows_of(samples: Iterable[Sample]) -> Iterator[Cells]:
    """The ids are the first choice that tells all samples apart, or else are their places."""
    spool = Spool((sample.shard, _id_choices(sample), tuple(sample)) for sample in samples)
    if (choice := _choice_of_ids(spool)) is None and (copies := DiskSet.of(_copies(spool))):
        spool = Spool(row for row in spool if _place(Sample(*row[2])) not in copies)
        choice = _choice_of_ids(spool)
    id_name, audio_name = free_name("id"), free_name("audio")
    for _, choices, (shard, position, audio, cells, names, is_cut) in spool:
        key = names[0] if isinstance(audio, UserError) or not audio else ""
        key = key if choice is None else choices[choice] or key
        own_id = column_of("id", cells) if choice == 0 else None
        row = {id_name: key, audio_name: audio}
        for name, value in cells.items():
            fields = match_fields((name,))
            is_taken = is_cut and any(field in fields for field in _OF_THE_SOURCE)
            if name != own_id:
                is_taken = is_taken or "id" in fields or "audio" in fields
                row[f"original_{name}" if is_taken else name] = value
        yield shard, position, tuple(row), list(row.values())


def _choice_of_ids(spool: Spool) -> int | None:
    def tells_apart(choice: int) -> bool:
        ids = ordered((own[choice],) for _, own, (_, position, *_) in spool if position)
        return ids.strictly_in_order and all(key for (key,) in ids)

    return next(filter(tells_apart, range(3)), None)


def _place(sample: Sample) -> str:
    return f"{sample.shard}:{sample.position}"


def _copies(spool: Spool) -> Iterator[str]:
    """The places of samples with the name, the cells and the bytes of an earlier one.

    A dataset on the hub may hold its parts once more, as `all`.
    """

    def named() -> Iterator[Row]:
        for _, choices, own in spool:
            sample = Sample(*own)
            if any(choices) and isinstance(sample.audio, str) and shard_of(sample.audio):
                # Not the path that its clip once had, which may differ.
                cells = {n: v for n, v in sample.cells.items() if "audio" not in match_fields((n,))}
                yield digest([choices[:2], cells]), sample.audio, _place(sample), max(choices)

    def with_bytes(rows: Spool) -> Iterator[Row]:
        for location, key, place, name in rows:
            with suppress(AudioError), open_stored(location) as file:
                yield (key, hashlib.sha256(file.read()).digest()), location, place, name

    repeated = ordered((at, key, *rest) for key, at, *rest in with_shared_key(ordered(named())))
    equal = groupby(ordered(with_bytes(repeated)), key_of)  # Read as they lie.
    if copies := Spool(row[2:] for _, own in equal for row in islice(own, 1, None)):
        place, name = next(iter(copies))
        warn_of_repeats(name, place, len(copies))
    return map(key_of, copies)


def _id_choices(sample: Sample) -> tuple[str, ...]:
    column = as_text(sample.cells.get(column_of("id", sample.cells) or ""))
    return tuple(map(as_id, (column, sample.names[0], sample.names[-1])))
