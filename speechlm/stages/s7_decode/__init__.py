"""Stage 7: decode the test sets, in shards that depend on the data and not on --nj."""

import logging
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from speechlm.config.model import ONCE_SHARED, family_of
from speechlm.config.score import reference_tables
from speechlm.devices import sees_accelerator
from speechlm.errors import UserError
from speechlm.formats.datadir.tables import (
    LISTED_FILE,
    Rejection,
    read_table,
    write_rejections,
    write_table,
)
from speechlm.generate.settings import check_settings, used_settings
from speechlm.models.folder import HEADER, ModelFolder
from speechlm.stages.common.jobs import run_array
from speechlm.stages.common.run import Run
from speechlm.stages.common.stamps import REVISIONS, STAMP, is_of_earlier_revision, read_stamp
from speechlm.stages.common.uses import Use
from speechlm.stages.common.workspace import Workspace
from speechlm.stages.s6_export import model_digest
from speechlm.stages.s7_decode import decoded_files
from speechlm.storage import digest, discard, file_digest, file_status, read_json, write_json

logger = logging.getLogger(__name__)

SHARD_UTTERANCES = 64


@dataclass
class Decoding:
    run: Run
    workspace: Workspace
    use: Use

    @property
    def directory(self) -> Path:
        return self.run.experiment / "decode" / self.use.name

    @cached_property
    def ids(self) -> list[str]:
        ids = sorted(read_table(self.workspace.dump / self.use.set_name / "ids"))
        most = self.run.config.decode.max_utterances
        if most and self.use.task.speaks and len(ids) > most:
            return sorted(random.Random(0).sample(ids, most))
        return ids

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Those of `decode` that have a say in it, by config key."""
        used = used_settings(self.run.config, self.use.task)
        if self.use.task.speaks and (most := self.run.config.decode.max_utterances):
            used["decode.max_utterances"] = most
        return used

    @cached_property
    def key(self) -> str:
        """A hash of all that its output depends on."""
        use, task, config = self.use, self.use.task, self.run.config
        tables = self.workspace.table_digests(use.set_name)
        inputs: list = list(self.workspace.input_digests(use, testing=True).values())
        if task.speaks:  # The reference is resynthesised.
            inputs.append(tables[task.targets[-1].table])
        inputs += [tables.get(name) for name in family_of(config.model).optional_tables]
        settings = {k: v for k, v in self.settings.items() if k != "decode.max_utterances"}
        how = task.parts, task.prompt_share, sorted(reference_tables(task.metrics))
        return digest([REVISIONS["decode"], _export(self.run), inputs, self.ids, settings, how])

    def stamp(self) -> dict[str, Any]:
        return read_stamp(self.directory)

    def shards(self) -> list[tuple[Path, list[str]]]:
        starts = enumerate(range(0, len(self.ids), SHARD_UTTERANCES))
        return [
            (self.directory / "shards" / f"{n}.json", self.ids[first : first + SHARD_UTTERANCES])
            for n, first in starts
        ]

    def problem(self) -> str | None:
        stamp = self.stamp()
        if not stamp.get("done") or stamp.get("key") != self.key:
            return f"{self.use.name} is not decoded with this model, data and settings"
        return decoded_files.fault(self.directory, stamp, self.ids)

    def is_edited(self) -> bool:
        """Whether a user has mended the hypotheses by hand."""
        return decoded_files.is_edited(self.directory, self.stamp(), self.ids)


def _export(run: Run) -> list:
    """All of the exported model but its default settings, which the run's own replace."""
    folder = run.experiment / "model"
    header = read_json(folder / HEADER)
    header["config"] = ONCE_SHARED | header["config"]["model"]
    files = sorted(path for path in folder.glob("tokenizers/**/*") if path.is_file())
    tokenizers = [_content(path, file_status(str(path))) for path in files]
    return [model_digest(run), header, tokenizers]


@cache
def _content(path: Path, _status: bytes) -> str:
    return file_digest(path)


def decodings(run: Run, workspace: Workspace) -> list[Decoding]:
    check_settings(run.config)
    return [Decoding(run, workspace, use) for use in workspace.test]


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
        _join(decoding)


def job(run: Run, number: int, jobs: int) -> None:
    from speechlm.models.opening import open_export
    from speechlm.stages.s7_decode.shard import ShardDecoder

    workspace, turn = run.workspace(), 0
    decoder = open_export(ModelFolder.open(run.experiment / "model"), run.config.decode.precision)
    logger.info(f"decoding on {decoder.model.device}, in {decoder.model.precision}")
    for decoding in decodings(run, workspace):
        if decoding.stamp().get("done"):
            continue
        worker = ShardDecoder(decoder, workspace, decoding.use, decoding.directory)
        for path, ids in decoding.shards():
            if turn % jobs == number and not path.exists():
                decoded_files.write_shard(decoding.directory, path, worker.decode(ids))
            turn += 1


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
    write_table(directory / "ids", dict.fromkeys(decoding.ids, ""))


def _join(decoding: Decoding) -> None:
    directory = decoding.directory
    tables: decoded_files.Tables = defaultdict(dict)
    for path, _ in decoding.shards():
        if (shard := decoded_files.read_shard(directory, path)) is None:
            raise UserError(f"{path} is missing or damaged. Run the same command again.")
        for name, table in shard.items():
            tables[name].update(table)
    target = decoding.use.task.targets[-1].table
    listed = [Rejection(key, target, why) for key, why in tables.pop(LISTED_FILE, {}).items()]
    write_rejections(directory / LISTED_FILE, listed)
    tables["ids"] = dict.fromkeys(decoding.ids, "")
    if decoding.use.task.speaks:
        tables.setdefault("wav.scp", {})
    else:
        tables["text"] = tables["ids"] | tables["text"]
    for name, values in tables.items():
        write_table(directory / name, values)
    decoded_files.review_backups(directory, decoding.stamp().get("backups", {}))
    files = [LISTED_FILE, *tables, *decoded_files.audio_files(tables)]
    stamp = {"key": decoding.key, "done": True, "settings": decoding.settings}
    stamp["revision"] = REVISIONS["decode"]
    write_json(directory / STAMP, stamp | decoded_files.record(directory, files))
    discard(directory / "shards")
    logger.info(f"{decoding.use.name}: {len(decoding.ids)} utterances in {directory}")
    if listed:
        logger.warning(f"{len(listed)} of them are listed in {directory / LISTED_FILE}")
