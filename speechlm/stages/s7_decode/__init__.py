"""Stage 7: decode the test sets, in shards that depend on the data and not on --nj."""

import logging
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from speechlm.config import Config
from speechlm.config.model import ONCE_SHARED, family_of
from speechlm.config.score import reference_tables
from speechlm.devices import sees_accelerator
from speechlm.errors import UserError
from speechlm.formats.datadir.sorted_table import SortedTable
from speechlm.formats.datadir.tables import LISTED_FILE, Rejection, write_rejections, write_rows
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.spool import Row, Spool
from speechlm.generate.settings import check_settings, used_settings
from speechlm.models.folder import HEADER, ModelFolder
from speechlm.progress import Progress
from speechlm.stages.common.jobs import run_array
from speechlm.stages.common.run import Run
from speechlm.stages.common.stamps import REVISIONS, STAMP, is_of_earlier_revision, read_stamp
from speechlm.stages.common.uses import Use
from speechlm.stages.common.workspace import Workspace
from speechlm.stages.s6_export import model_digest
from speechlm.stages.s7_decode import decoded_files
from speechlm.storage import (
    damage,
    digest,
    discard,
    file_digest,
    file_status,
    read_json,
    write_json,
)

logger = logging.getLogger(__name__)

SHARD_UTTERANCES = 64


@dataclass
class Decoding:
    config: Config
    use: Use
    checked: Path
    """The set, as stage 2 leaves it."""
    directory: Path
    sources: Callable[[], list]
    """Gives hashes of the model and of the tables that it reads."""
    shard_seconds: float = math.inf
    """A shard ends early once it holds this much audio."""

    @cached_property
    def ids(self) -> list[str]:
        ids = [key for key, _ in SortedTable(self.checked / "ids").rows()]
        most = self.config.decode.max_utterances
        if most and self.use.task.speaks and len(ids) > most:
            return sorted(random.Random(0).sample(ids, most))
        return ids

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Those of `decode` that have a say in it, by config key."""
        used = used_settings(self.config, self.use.task)
        if self.use.task.speaks and (most := self.config.decode.max_utterances):
            used["decode.max_utterances"] = most
        return used

    @cached_property
    def key(self) -> str:
        """A hash of all that its output depends on."""
        task = self.use.task
        settings = {k: v for k, v in self.settings.items() if k != "decode.max_utterances"}
        how = task.parts, task.prompt_share, sorted(reference_tables(task.metrics))
        return digest([REVISIONS["decode"], *self.sources(), self.ids, settings, how])

    def stamp(self) -> dict[str, Any]:
        return read_stamp(self.directory)

    def shards(self) -> list[tuple[Path, list[str]]]:
        is_limited = self.shard_seconds < math.inf
        durations = DiskTable(SortedTable(self.checked / "utt2dur").rows() if is_limited else ())
        shards: list[list[str]] = []
        seconds = 0.0
        for key in self.ids:
            if not shards or len(shards[-1]) == SHARD_UTTERANCES or seconds >= self.shard_seconds:
                shards.append([])
                seconds = 0.0
            shards[-1].append(key)
            seconds += float(durations.get(key, 0))
        return [(self.directory / "shards" / f"{n}.json", ids) for n, ids in enumerate(shards)]

    def problem(self) -> str | None:
        stamp = self.stamp()
        if not stamp.get("done") or stamp.get("key") != self.key:
            return f"{self.use.name} is not decoded with this model, data and settings"
        if self.is_edited():
            del stamp["files"][decoded_files.HYPOTHESES]
        return damage(self.directory, stamp["files"])

    def is_edited(self) -> bool:
        """Whether a user has mended the hypotheses by hand."""
        return decoded_files.is_edited(self.directory, self.stamp(), self.ids)


def export_key(folder: Path, weights_digest: str) -> list:
    """All of an exported model but its default settings, which a decoding's own replace."""
    header = read_json(folder / HEADER)
    header["config"] = ONCE_SHARED | header["config"]["model"]
    files = sorted(path for path in folder.glob("tokenizers/**/*") if path.is_file())
    tokenizers = [_content(path, file_status(str(path))) for path in files]
    return [weights_digest, header, tokenizers]


@cache
def _content(path: Path, _status: bytes) -> str:
    return file_digest(path)


def _sources(run: Run, workspace: Workspace, use: Use) -> list:
    tables = workspace.table_digests(use.set_name)
    inputs: list = list(workspace.input_digests(use, testing=True).values())
    if use.task.speaks:  # The reference is resynthesised.
        inputs.append(tables[use.task.targets[-1].table])
    inputs += [tables.get(name) for name in family_of(run.config.model).optional_tables]
    return [export_key(run.experiment / "model", model_digest(run)), inputs]


def decodings(run: Run, workspace: Workspace) -> list[Decoding]:
    check_settings(run.config)
    return [
        Decoding(
            run.config,
            use,
            workspace.dump / use.set_name,
            run.decoded / use.name,
            partial(_sources, run, workspace, use),
        )
        for use in workspace.test
    ]


def is_outdated(run: Run) -> bool:
    stamps = (decoding.stamp() for decoding in decodings(run, run.workspace()))
    return any(is_of_earlier_revision(stamp, "decode") for stamp in stamps if stamp.get("done"))


def problem(run: Run) -> str | None:
    return next(filter(None, (one.problem() for one in decodings(run, run.workspace()))), None)


def execute(run: Run) -> None:
    waiting = [one for one in decodings(run, run.workspace()) if one.problem()]
    for decoding in waiting:
        _begin(decoding)
    shards = [path for decoding in waiting for path, _ in decoding.shards()]
    if kept := sum(path.exists() for path in shards):
        logger.info(f"{kept} of {len(shards)} shards are already decoded")
    if run.ngpu is None and not run.stays_on_cpu and sees_accelerator():
        run = replace(run, ngpu=1, num_nodes=1)  # As stage 5 does.
    run_array(run, job, len(shards), shards, accelerated=bool(run.ngpu))
    for decoding in waiting:
        _tell(decoding, _join(decoding))


def job(run: Run, number: int, jobs: int) -> None:
    from speechlm.models.opening import open_export
    from speechlm.stages.s7_decode.inputs import StoredInputs
    from speechlm.stages.s7_decode.shard import ShardDecoder

    workspace, turn = run.workspace(), 0
    decoder = open_export(ModelFolder.open(run.experiment / "model"), run.config.decode.precision)
    logger.info(f"decoding on {decoder.model.device}, in {decoder.model.precision}")
    for decoding in decodings(run, workspace):
        if decoding.stamp().get("done"):
            continue
        task, inputs = decoding.use.task, StoredInputs(workspace, decoding.use)
        worker = ShardDecoder(decoder, task, run.config.decode, inputs, decoding.directory)
        for path, ids in decoding.shards():
            if turn % jobs == number and not path.exists():
                decoded_files.write_shard(decoding.directory, path, worker.decode(ids))
            turn += 1


def decode_here(
    decoding: Decoding, decode: Callable[[list[str]], decoded_files.Tables], *, quiet: bool = False
) -> None:
    """Do what is left of one decoding in this process, with a `ShardDecoder.decode`."""
    _begin(decoding)
    waiting = [(path, ids) for path, ids in decoding.shards() if not path.exists()]
    total = len(decoding.ids)
    if done := total - sum(len(ids) for _, ids in waiting):
        logger.info(f"{decoding.use.name}: {done} of {total} utterances are already decoded")
    with Progress(decoding.use.name, total, "utterances", done) as progress:
        for path, ids in waiting:
            decoded_files.write_shard(decoding.directory, path, decode(ids))
            progress.advance(len(ids))
    listed = _join(decoding)
    if not quiet:
        _tell(decoding, listed)


def _begin(decoding: Decoding) -> None:
    """Leave only the whole shards of an unfinished decoding with the same key."""
    directory, stamp = decoding.directory, decoding.stamp()
    if stamp.get("key") == decoding.key and not stamp.get("done"):
        for path, _ in decoding.shards():
            if decoded_files.read_shard(directory, path) is None:
                path.unlink(missing_ok=True)
        return
    if stamp.get("key") == decoding.key:
        logger.info(f"{decoding.problem()}, so {decoding.use.name} is decoded again")
    backups = stamp.get("backups", {}) | decoded_files.clear(directory, stamp, decoding.ids)
    write_json(directory / STAMP, {"key": decoding.key, "done": False, "backups": backups})
    write_rows(directory / "ids", ((key, "") for key in decoding.ids))


def _join(decoding: Decoding) -> int:
    """Returns how many utterances are listed."""
    directory, task = decoding.directory, decoding.use.task
    main = "wav.scp" if task.speaks else "text"
    names = {main}

    def lines() -> Iterator[Row]:
        for path, ids in decoding.shards():
            if (shard := decoded_files.read_shard(directory, path)) is None:
                raise UserError(f"{path} is missing or damaged. Run the same command again.")
            shard["ids"] = dict.fromkeys(ids, "")
            if not task.speaks:
                shard[main] = shard["ids"] | shard.get(main, {})
            names.update(shard)
            yield from ((key, line, name) for name in shard for key, line in shard[name].items())

    spool = Spool(lines())

    def table(wanted: str) -> DiskTable:
        return DiskTable((key, line) for key, line, name in spool if name == wanted)

    listed, target = table(LISTED_FILE), task.targets[-1].file
    reasons = (Rejection(key, target, why) for key, why in listed.items())
    write_rejections(directory / LISTED_FILE, reasons)
    for name in names - {LISTED_FILE}:
        write_rows(directory / name, table(name).items())
    decoded_files.review_backups(directory, decoding.stamp().get("backups", {}))
    recordings = (line for _, line, name in spool if name.endswith(".scp"))
    files = [*names | {LISTED_FILE}, *recordings]
    stamp = {"key": decoding.key, "done": True, "settings": decoding.settings}
    stamp["revision"] = REVISIONS["decode"]
    write_json(directory / STAMP, stamp | decoded_files.record(directory, files))
    discard(directory / "shards")
    return len(listed)


def _tell(decoding: Decoding, listed: int) -> None:
    logger.info(f"{decoding.use.name}: {len(decoding.ids)} utterances in {decoding.directory}")
    if listed:
        logger.warning(f"{listed} of them are listed in {decoding.directory / LISTED_FILE}")
