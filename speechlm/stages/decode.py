"""Stage 7: decode the test sets, in shards that depend on the data and not on --nj."""

import logging
import random
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from speechlm.config import to_plain
from speechlm.formats.tables import (
    LISTED_FILE,
    Rejection,
    read_table,
    write_rejections,
    write_table,
)
from speechlm.stages.export import model_digest
from speechlm.stages.jobs import run_array
from speechlm.stages.run import Run
from speechlm.stages.workspace import STAMP, Use, Workspace, read_stamp
from speechlm.storage import digest, discard, read_json, write_json

logger = logging.getLogger(__name__)

SHARD_UTTERANCES = 64


class Decoding(NamedTuple):
    use: Use
    directory: Path
    key: str
    """A hash of all that its output depends on."""
    ids: list[str]

    def shards(self) -> list[tuple[Path, list[str]]]:
        starts = enumerate(range(0, len(self.ids), SHARD_UTTERANCES))
        return [
            (self.directory / "shards" / f"{n}.json", self.ids[first : first + SHARD_UTTERANCES])
            for n, first in starts
        ]

    def is_done(self) -> bool:
        return read_stamp(self.directory) == {"key": self.key, "done": True}


def speaks(use: Use) -> bool:
    return not use.task.is_dialogue and use.task.targets[-1].modality == "audio"


def decodings(run: Run, workspace: Workspace) -> list[Decoding]:
    result, model = [], model_digest(run)
    for use in workspace.test:
        settings, task = run.config.decode, use.task
        ids = sorted(read_table(workspace.dump / use.set_name / "ids"))
        if speaks(use) and len(ids) > (settings.max_utterances or len(ids)):
            ids = sorted(random.Random(0).sample(ids, settings.max_utterances or 0))
        inputs = list(workspace.input_digests(use, testing=True).values())
        if speaks(use):  # The reference is resynthesised.
            inputs.append(workspace.table_digests(use.set_name)[task.targets[-1].table])
        searches = [
            to_plain(settings.search(task.name, part.modality, is_last))
            for part in task.targets
            for is_last in (False, True)
        ]
        how = searches, settings.seed, task.prompt_share
        key = digest([model, inputs, ids, how, "perplexity" in task.metrics])
        result.append(Decoding(use, run.experiment / "decode" / use.name, key, ids))
    return result


def problem(run: Run) -> str | None:
    for decoding in decodings(run, run.workspace()):
        if not decoding.is_done():
            return f"{decoding.use.name} is not decoded with this model, data and settings"
    return None


def execute(run: Run) -> None:
    waiting = [one for one in decodings(run, run.workspace()) if not one.is_done()]
    if not waiting:
        logger.info("up to date")
        return
    for decoding in waiting:
        if read_stamp(decoding.directory).get("key") != decoding.key:
            discard(decoding.directory)
            write_json(decoding.directory / STAMP, {"key": decoding.key, "done": False})
    shards = [path for decoding in waiting for path, _ in decoding.shards()]
    if kept := sum(path.exists() for path in shards):
        logger.info(f"{kept} of {len(shards)} shards are already decoded")
    jobs = min(run.nj, len(shards), (run.ngpu or run.nj) * run.num_nodes)
    options = ["--gpu", "1"] if run.ngpu else []
    runner = run.decode_cmd or "run.py"
    run_array(run, "decode", runner, jobs, run.experiment / "log", shards, options)
    for decoding in waiting:
        _join(decoding)


def job(run: Run, number: int, jobs: int) -> None:
    from speechlm.stages.decode_shard import ShardDecoder, open_decoder

    workspace, turn = run.workspace(), 0
    decoder = open_decoder(run, number)
    for decoding in decodings(run, workspace):
        if decoding.is_done():
            continue
        worker = ShardDecoder(decoder, workspace, decoding.use, decoding.directory)
        for path, ids in decoding.shards():
            if turn % jobs == number and not path.exists():
                write_json(path, worker.decode(ids))
            turn += 1


def _join(decoding: Decoding) -> None:
    directory = decoding.directory
    tables: dict[str, dict[str, str]] = defaultdict(dict)
    for path, _ in decoding.shards():
        for name, table in read_json(path).items():
            tables[name].update(table)
    table = decoding.use.task.targets[-1].table
    listed = [Rejection(key, table, why) for key, why in tables.pop(LISTED_FILE, {}).items()]
    write_rejections(directory / LISTED_FILE, listed)
    tables["ids"] = dict.fromkeys(decoding.ids, "")
    if speaks(decoding.use):
        tables.setdefault("wav.scp", {})
    else:
        tables["text"] = tables["ids"] | tables["text"]
    for name, values in tables.items():
        write_table(directory / name, values)
    write_json(directory / STAMP, {"key": decoding.key, "done": True})
    discard(directory / "shards")
    logger.info(f"{decoding.use.name}: {len(decoding.ids)} utterances in {directory}")
    if listed:
        logger.warning(f"{len(listed)} of them are listed in {directory / LISTED_FILE}")
