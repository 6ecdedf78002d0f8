"""Stage 4: tokens for every table that a task reads. Shards depend on the data, not on --nj."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from speechlm import allocator
from speechlm.formats.audio import AudioSource
from speechlm.formats.audio.loading import ReadAhead, load_validated_at
from speechlm.formats.datadir.overlap import CLIPS_SUFFIX
from speechlm.formats.datadir.sorted_table import SortedAudioTable, SortedTable
from speechlm.formats.datadir.tables import REJECTED_FILE
from speechlm.sequence.task import Part
from speechlm.stages.common.jobs import run_array
from speechlm.stages.common.run import Run
from speechlm.stages.common.workspace import Workspace
from speechlm.storage import discard
from speechlm.tokenizers.base import AudioTokenizer, Tokenizer
from speechlm.tokenizers.folder import load_tokenizer, read_space
from speechlm.tokenizers.token_store import (
    HEADER,
    TokenFormat,
    join_shards,
    read_index,
    shard_dir,
    shard_writer,
)
from speechlm.tokenizers.token_store.checks import is_sound_shard, store_problem
from speechlm.tokenizers.token_store.checksums import CHECKSUMS

logger = logging.getLogger(__name__)

SHARD_UTTERANCES = 250
BATCH_SECONDS = 600
"""The audio that a network is handed at once. It sorts that by length, and cuts it to fit."""
_Batch = dict[str, list[Any]]
"""By utterance, its value for each store."""


class _Store(NamedTuple):
    directory: Path
    set_name: str
    part: Part
    speed: float
    testing: bool


class _Table:
    """A table, with the stores to make of it. They are made together, to read its audio once."""

    def __init__(self, workspace: Workspace, stores: list[_Store]) -> None:
        self.stores, set_name, part = stores, stores[0].set_name, stores[0].part
        folder = workspace.dump / set_name
        self.size: int = workspace.set_stamp(set_name)["ids"]
        self._entries: SortedAudioTable | SortedTable
        if part.modality == "audio":
            self._entries = SortedAudioTable(folder, part.table, workspace.root)
            self._clips = SortedTable(folder / (part.table + CLIPS_SUFFIX))
        else:
            self._entries = SortedTable(folder / part.table)
        # Enough shards to share among jobs, each small enough that a kill loses little.
        self.shards = max(min(-(-self.size // SHARD_UTTERANCES), 64), -(-self.size // 5000))

    @cached_property
    def _lines(self) -> list[Iterable[int]]:
        """Of each shard. Finding them may read the whole table, which only the jobs need."""
        return self._entries.shards(self.shards)

    def rows(self, shard: int) -> Iterator[tuple[str, Any]]:
        numbers = self._lines[shard]
        if isinstance(self._entries, SortedTable):
            return self._entries.rows(numbers)
        pairs = zip(self._entries.rows(numbers), self._clips.rows(numbers), strict=True)
        return ((key, _with_end(source, clip)) for (key, source), (_, clip) in pairs)

    def begin(self, shard: int, ahead: ReadAhead) -> list[tuple[str, Any]]:
        rows = list(self.rows(shard))
        ahead.expect([one.location for _, one in rows if isinstance(one, AudioSource)])
        return rows

    def lacking(self, shard: int) -> list[_Store]:
        return [store for store in self.stores if not shard_dir(store.directory, shard).exists()]


def _with_end(source: AudioSource, clip: str) -> AudioSource:
    """Stage 2 has found where a file really ends, which can cost as much as decoding it."""
    if source.end is not None:
        return source
    *_, last, rate = clip.split()
    return source._replace(end=int(last) / int(rate))


def _stores(workspace: Workspace) -> list[_Store]:
    stores = {}
    for set_name, part, speed, testing in workspace.to_tokenize():
        directory = workspace.tokens_dir(set_name, part, speed, testing=testing)
        stores[directory] = _Store(directory, set_name, part, speed, testing)
    return list(stores.values())


def _tables(workspace: Workspace, stores: Iterable[_Store]) -> list[_Table]:
    groups: dict[tuple[str, str], list[_Store]] = {}
    for store in stores:
        groups.setdefault((store.set_name, store.part.table), []).append(store)
    return [_Table(workspace, group) for group in groups.values()]


def _token_format(workspace: Workspace, store: _Store) -> TokenFormat:
    return TokenFormat.of(read_space(workspace.tokenizer_dir(store.part.tokenizer)))


def _is_finished(store: _Store) -> bool:
    return (store.directory / HEADER).is_file()


def problem(run: Run, *, thorough: bool = False) -> str | None:
    workspace = run.workspace()
    for store in _stores(workspace):
        if not _is_finished(store):
            return f"{store.set_name}/{store.part.table} has no tokens from the current tokenizer"
        token_format = _token_format(workspace, store)
        if fault := store_problem(store.directory, token_format, thorough=thorough):
            return fault
    return None


def is_up_to_date(run: Run) -> bool:
    return problem(run, thorough=True) is None


def execute(run: Run) -> None:
    workspace, stores = run.workspace(), []
    for store in _stores(workspace):
        if _is_finished(store):
            fault = store_problem(store.directory, _token_format(workspace, store), thorough=True)
            if fault is None:
                continue
            logger.warning(f"{fault}; it is made again.")
        workspace.check_can_tokenize(store.set_name, store.part, testing=store.testing)
        stores.append(store)
    if stores:
        _make(run, workspace, _tables(workspace, stores))
    logger.info(f"{len(stores)} table(s) tokenized into {workspace.dump / 'tokens'}")


def _make(run: Run, workspace: Workspace, tables: list[_Table]) -> None:
    pairs = [(table, store) for table in tables for store in table.stores]
    for table, store in pairs:
        _keep_sound_shards(table, store.directory, _token_format(workspace, store))
    shards = [shard_dir(s.directory, n) for t, s in pairs for n in range(t.shards)]
    most_jobs = min(sum(t.shards for t in tables), max(t.size for t in tables))
    run_array(run, job, most_jobs, shards, _run_networks(run, (store for _, store in pairs)))
    for table, store in pairs:
        join_shards(store.directory, table.shards, _token_format(workspace, store))


def _keep_sound_shards(table: _Table, directory: Path, token_format: TokenFormat) -> None:
    for name in HEADER, CHECKSUMS, REJECTED_FILE:
        (directory / name).unlink(missing_ok=True)
    for shard in range(table.shards):
        if (folder := shard_dir(directory, shard)).exists() and not (
            is_sound_shard(folder, token_format, thorough=True)
            # An earlier release may have cut the table in other places.
            and read_index(folder)[0].tolist() == [key.encode() for key, _ in table.rows(shard)]
        ):
            discard(folder)


def job(run: Run, number: int, jobs: int) -> None:
    """Write every `jobs`-th shard that is not there yet."""
    allocator.use_for_arrow()
    workspace, load, ahead = run.workspace(), cache(load_tokenizer), ReadAhead()
    tables = _tables(workspace, itertools.filterfalse(_is_finished, _stores(workspace)))
    shards = [(table, shard) for table in tables for shard in range(table.shards)]
    begun = (
        (shard, stores, table.begin(shard, ahead))
        for table, shard in shards[number::jobs]
        if (stores := table.lacking(shard))
    )
    for shard, stores, rows in _one_ahead(begun):
        tokenizers = [load(workspace.tokenizer_dir(store.part.tokenizer)) for store in stores]
        # Fewer samples, heard at the tokenizer's rate, are faster speech.
        rates = [
            round(tokenizer.sample_rate / store.speed)
            for store, tokenizer in zip(stores, tokenizers, strict=True)
            if isinstance(tokenizer, AudioTokenizer)
        ]
        seconds = BATCH_SECONDS if _run_networks(run, stores) else 0
        batches = _batches(rows, ahead, rates, seconds, len(stores))
        _write_shard(batches, shard, stores, tokenizers)


def _one_ahead(items: Iterable[Any]) -> Iterator[Any]:
    """Each is given once the next has been made."""
    return (item for item, _ in itertools.pairwise(itertools.chain(items, [None])))


def _run_networks(run: Run, stores: Iterable[_Store]) -> bool:
    return any(run.config.tokenizers[store.part.tokenizer].runs_network for store in stores)


def _batches(
    rows: Iterable[tuple[str, Any]], ahead: ReadAhead, rates: list[int], seconds: float, stores: int
) -> Iterator[_Batch]:
    """Of that much audio, or of one text. The shard alone decides them, and so their rounding."""
    if not rates:
        yield from ({key: [text] * stores} for key, text in rows)
        return
    batch, samples = {}, 0
    for key, clips in load_validated_at(rows, rates, ahead.open):
        batch[key], samples = clips, samples + len(clips[0])
        if samples >= seconds * rates[0]:
            yield batch
            batch, samples = {}, 0
    if batch:
        yield batch


def _write_shard(
    batches: Iterable[_Batch], shard: int, stores: list[_Store], tokenizers: list[Tokenizer]
) -> None:
    with ExitStack() as stack:
        writers = [
            stack.enter_context(
                shard_writer(store.directory, shard, TokenFormat.of(tokenizer.space))
            )
            for store, tokenizer in zip(stores, tokenizers, strict=True)
        ]
        for batch in batches:
            columns = zip(*batch.values(), strict=True)
            for add, tokenizer, values, store in zip(
                writers, tokenizers, columns, stores, strict=True
            ):
                for utterance, tokens in zip(batch, tokenizer.encode_batch(values), strict=True):
                    tokenizer.space.check(tokens, store.part.tokenizer, utterance)
                    add(utterance, tokens)
