"""Stage 3: train each tokenizer on the training sets."""

import array
import bisect
import itertools
import logging
import random
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

import numpy as np

from speechlm.formats.audio import AudioError, AudioSource, load_many, write_wav
from speechlm.formats.sorted_table import SortedAudioTable, SortedTable
from speechlm.progress import Progress
from speechlm.stages.run import Run
from speechlm.stages.workspace import STAMP, Workspace, read_stamp
from speechlm.storage import digest, file_digest, staged_dir, write_json
from speechlm.tokenizers.base import AudioTokenizer
from speechlm.tokenizers.store import HEADER, train_tokenizer

logger = logging.getLogger(__name__)

SAMPLE_CLIPS = 3


def _missing(workspace: Workspace) -> list[str]:
    names = workspace.tokenizer_sources
    return [name for name in names if not read_stamp(workspace.tokenizer_dir(name))]


def problem(run: Run) -> str | None:
    for name in _missing(run.workspace()):
        return f"there is no {name} tokenizer for this training data and these settings"
    return None


def execute(run: Run) -> None:
    workspace = run.workspace()
    missing = _missing(workspace)
    for name in missing:
        with chdir(workspace.root):
            _train(workspace, name)
    if not missing:
        logger.info("up to date")


class _ShuffledSources:
    """The clips of several tables in a seeded order, which costs four bytes a clip."""

    def __init__(self, tables: list[tuple[Path, str]]) -> None:
        self._tables = [SortedAudioTable(*table) for table in tables]
        self._firsts = [0, *itertools.accumulate(map(len, self._tables))]
        self._order = array.array("I", range(self._firsts[-1]))
        random.Random(0).shuffle(self._order)

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[tuple[str, AudioSource]]:
        for clip in self._order:
            number = bisect.bisect_right(self._firsts, clip) - 1
            row = clip - self._firsts[number]
            yield from self._tables[number].rows(row, row + 1)


def _train(workspace: Workspace, name: str) -> None:
    config, directory = workspace.config.tokenizers[name], workspace.tokenizer_dir(name)
    tables = [
        (workspace.dump / set_name, table) for set_name, table in workspace.tokenizer_sources[name]
    ]

    sources = _ShuffledSources(tables if config.MODALITY == "audio" else [])

    def clips(sample_rate: int) -> Iterator[np.ndarray]:
        with Progress(f"reading audio for {name}, at most", len(sources), "clips") as progress:
            for source in sources:
                progress.advance()
                # One at a time: shuffled segments would not share a decoded recording anyway.
                for _, samples in load_many([source], sample_rate):
                    if not isinstance(samples, AudioError):  # Stage 4 lists it.
                        yield samples

    texts = (text for folder, table in tables for _, text in SortedTable(folder / table).rows())
    with staged_dir(directory) as partial:
        data = clips if config.MODALITY == "audio" else filter(None, texts)
        tokenizer = train_tokenizer(name, config, data, partial)
        files = sorted(
            path for path in partial.rglob("*") if path.is_file() and path.name != HEADER
        )
        content = digest([workspace.tokenizer_settings(name), *map(file_digest, files)])
        write_json(partial / STAMP, {"digest": content})
        note = ""
        if tables and isinstance(tokenizer, AudioTokenizer) and tokenizer.can_decode:
            _write_samples(tokenizer, clips(tokenizer.sample_rate), partial / "samples")
            note = f"; hear what they keep in {directory / 'samples'}"
    space = tokenizer.space
    frame = "features" if space.continuous else f"x {space.codebook_size} tokens"
    logger.info(f"{name}: {config.type}, {space.streams} {frame}{note}")


def _write_samples(tokenizer: AudioTokenizer, clips: Iterator[np.ndarray], folder: Path) -> None:
    for number, clip in enumerate(itertools.islice(clips, SAMPLE_CLIPS), 1):
        rebuilt = tokenizer.decode(tokenizer.encode(clip))
        write_wav(folder / f"{number}_original.wav", clip, tokenizer.sample_rate)
        write_wav(folder / f"{number}_resynthesized.wav", rebuilt, tokenizer.sample_rate)
