"""The clips of a training set in a seeded order, for a tokenizer that reads only the first few."""

import array
import bisect
import itertools
import random
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

from speechlm.formats.audio import AudioSource
from speechlm.formats.audio.loading import load_validated
from speechlm.formats.datadir.sorted_table import SortedAudioTable
from speechlm.progress import counted

# So much is loaded together, decoding each recording once. It bounds what waits in $TMPDIR.
_WINDOW_SECONDS = 10 * 3600
_WINDOW_CLIPS = 20_000


def shuffled_clips(
    tables: list[tuple[Path, str, Collection[str]]],
    sample_rate: int,
    label: str,
    root: Path | None = None,
) -> Iterator[np.ndarray]:
    """Each of `tables` is a folder that stage 2 wrote, a table in it, and the ids to leave out.

    Relative paths in them start at `root`.
    """
    opened = [SortedAudioTable(folder, name, root) for folder, name, _ in tables]
    firsts = [0, *itertools.accumulate(map(len, opened))]
    order = array.array("I")
    for table, first, (_, _, left_out) in zip(opened, firsts, tables, strict=False):
        rows = enumerate(table.index.rows(), first)
        order.extend(row for row, (key, _) in rows if key not in left_out)
    random.Random(0).shuffle(order)

    def items() -> Iterator[tuple[str, AudioSource]]:
        for clip in order:
            number = bisect.bisect_right(firsts, clip) - 1
            yield from opened[number].rows([clip - firsts[number]])

    clips = (clip for part in _windows(items()) for _, clip in load_validated(part, sample_rate))
    yield from counted(clips, label, len(order), "clips")


def _windows(items: Iterable[tuple[str, AudioSource]]) -> Iterator[list[tuple[str, AudioSource]]]:
    window, seconds = [], 0.0
    for key, source in items:
        window.append((key, source))
        seconds += 0 if source.end is None else source.end - source.start
        if seconds > _WINDOW_SECONDS or len(window) == _WINDOW_CLIPS:
            yield window
            window, seconds = [], 0.0
    yield window
