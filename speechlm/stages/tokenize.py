"""Stage 4: tokens for every table that a task reads. Shards depend on the data, not on --nj."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import chdir
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from speechlm.formats.audio import AudioError, load_many
from speechlm.formats.sorted_table import SortedAudioTable, SortedTable
from speechlm.formats.tables import REJECTED_FILE, Rejection, read_rejections
from speechlm.formats.token_store import HEADER, join_shards, shard_dir, write_shard
from speechlm.sequence.task import Part
from speechlm.stages.jobs import run_array
from speechlm.stages.run import Run
from speechlm.stages.workspace import Workspace
from speechlm.tokenizers.base import AudioTokenizer, Tokenizer
from speechlm.tokenizers.store import load_tokenizer, read_space

logger = logging.getLogger(__name__)


class _Store(NamedTuple):
    directory: Path
    set_name: str
    part: Part
    speed: float
    shards: int


def _unfinished(workspace: Workspace) -> list[_Store]:
    uses = [(use, False) for use in workspace.train + workspace.valid]
    stores = {}
    for use, testing in uses + [(use, True) for use in workspace.test]:
        ids = workspace.set_stamp(use.set_name)["ids"]
        # Enough shards to share among jobs, each small enough that a kill loses little.
        shards = max(min(-(-ids // 250), 64), -(-ids // 5000))
        for part, speed in itertools.product(workspace.parts(use, testing=testing), use.speeds):
            directory = workspace.tokens_dir(use.set_name, part, speed)
            if not (directory / HEADER).is_file():
                stores[directory] = _Store(directory, use.set_name, part, speed, shards)
    return list(stores.values())


def problem(run: Run) -> str | None:
    for store in _unfinished(run.workspace()):
        return f"{store.set_name}/{store.part.table} has no tokens from the current tokenizer"
    return None


def execute(run: Run) -> None:
    workspace = run.workspace()
    stores = _unfinished(workspace)
    if not stores:
        logger.info("up to date")
        return
    shards = [shard_dir(store.directory, n) for store in stores for n in range(store.shards)]
    largest_set = max(workspace.set_stamp(store.set_name)["ids"] for store in stores)
    if run.train_cmd is None:
        job(run, 0, 1)
    else:
        jobs = min(run.nj, len(shards), largest_set)
        run_array(run, "tokenize", run.train_cmd, jobs, workspace.dump / "log", shards)
    for store in stores:
        space = read_space(workspace.tokenizer_dir(store.part.tokenizer))
        join_shards(
            store.directory, store.shards, space.streams, space.codebook_size, space.continuous
        )
        if rejected := read_rejections(store.directory / REJECTED_FILE):
            logger.warning(
                f"{len(rejected)} could not be read; see {store.directory / REJECTED_FILE}"
            )
    logger.info(f"{len(stores)} table(s) tokenized into {workspace.dump / 'tokens'}")


def job(run: Run, number: int, jobs: int) -> None:
    """Write every `jobs`-th shard that is not there yet."""
    workspace, turn, load = run.workspace(), itertools.count(), cache(load_tokenizer)
    for store in _unfinished(workspace):
        mine = [shard for shard in range(store.shards) if next(turn) % jobs == number]
        if not (
            mine := [shard for shard in mine if not shard_dir(store.directory, shard).exists()]
        ):
            continue
        tokenizer = load(workspace.tokenizer_dir(store.part.tokenizer))
        folder, table = workspace.dump / store.set_name, store.part.table
        with chdir(workspace.root):
            is_audio = store.part.modality == "audio"
            entries = SortedAudioTable(folder, table) if is_audio else SortedTable(folder / table)
            for shard in mine:
                first, last = (len(entries) * edge // store.shards for edge in (shard, shard + 1))
                encoded = _encode(tokenizer, store, entries.rows(first, last))
                write_shard(store.directory, shard, encoded)


def _encode(
    tokenizer: Tokenizer, store: _Store, items: Iterable[tuple[str, Any]]
) -> Iterator[tuple[str, np.ndarray] | Rejection]:
    if isinstance(tokenizer, AudioTokenizer):
        # Fewer samples, heard at the tokenizer's rate, are faster speech.
        items = load_many(items, round(tokenizer.sample_rate / store.speed))
    for utterance, value in items:
        if isinstance(value, AudioError):
            yield Rejection(utterance, store.part.table, str(value))
        else:
            yield utterance, tokenizer.encode(value)
