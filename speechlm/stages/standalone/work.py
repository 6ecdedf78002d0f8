"""The folder in which a command prepares, checks and decodes a corpus, laid out as a recipe's."""

import logging
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from speechlm.config import MixEntry
from speechlm.config.model import family_of
from speechlm.config.score import reference_tables
from speechlm.errors import UserError, suggest
from speechlm.formats.datadir.fingerprint import fingerprint
from speechlm.formats.datadir.output_dir import RECORD, guarded_outputs
from speechlm.formats.datadir.tables import REJECTED_FILE, read_rejections
from speechlm.formats.prepare import preparing, require_utterances
from speechlm.formats.readers.detect import read_corpus, read_sets
from speechlm.formats.readers.names import stem_of
from speechlm.formats.remote import located
from speechlm.formats.splitting.marks import follow_marks
from speechlm.formats.spool import spilling_near
from speechlm.sequence.task import TURNS_TABLE, Task
from speechlm.stages.common.run import count_cores
from speechlm.stages.common.stamps import read_stamp
from speechlm.stages.common.uses import Use
from speechlm.stages.s2_validate import check_set, needs_check
from speechlm.stages.s7_decode import Decoding, decode_here
from speechlm.stages.s7_decode.inputs import Inputs
from speechlm.stages.s7_decode.shard import ShardDecoder
from speechlm.stages.standalone.model import NamedModel
from speechlm.storage import locked, write_json

logger = logging.getLogger(__name__)

MARK = ".speechlm.json"
"""Names the command whose folder it is. It is written first."""
SHARD_SECONDS = 1800
_FOLDERS = "data", "dump", "decode"


class CheckedSet(NamedTuple):
    name: str
    prepared: Path
    """The Kaldi directory that `prepare` made."""
    folder: Path
    """What is usable of it, as stage 2 leaves a set."""
    digests: dict[str, str]
    """Of each table."""


@dataclass(frozen=True)
class WorkFolder:
    directory: Path
    source: Path

    def check(
        self, *, held_out: bool, split: str | None = None, without: Collection[str] = ()
    ) -> CheckedSet:
        """The audio is read again only if it has changed. See `validate_dir` for `held_out`.

        `split` names one of the corpus's own sets. Without it, the corpus is one set.
        The tables `without` are not read.
        """
        name = split or _set_name(self.source)
        prepared, folder = self.directory / "data" / name, self.directory / "dump" / name
        with preparing(self.source, prepared, [prepared]):
            if split:
                sets = follow_marks(read_sets(self.source), self.source)
            else:
                sets = {name: read_corpus(self.source)}
            if name not in sets:
                raise UserError(f"{self.source} has no {name} set. {suggest(name, sets)}")
            # With no audio nothing would be left, and the refusal would call the corpus empty.
            for table in without if any(one.endswith(".scp") for one in sets[name].tables) else ():
                sets[name].tables.pop(table, None)
            require_utterances(sets[name], self.source)
            with guarded_outputs([prepared]) as [fresh]:
                sets[name].write(fresh)
        with spilling_near(self.directory):
            inputs = {"data": fingerprint(prepared), "held_out": held_out}
        if needs_check(prepared, folder, inputs):
            try:
                check_set(prepared, folder, inputs, count_cores())
            except UserError as error:
                if str(prepared) not in str(error):
                    raise
                raise UserError(f"{error}\n{prepared} is made from {self.source}.") from None
        elif listed := read_rejections(folder / REJECTED_FILE):
            logger.warning(f"{len(listed)} utterance(s) are listed in {folder / REJECTED_FILE}")
        return CheckedSet(name, prepared, folder, read_stamp(folder)["digests"])

    def decode(
        self,
        model: NamedModel,
        data: CheckedSet,
        task: Task,
        worker: type[ShardDecoder] = ShardDecoder,
    ) -> Decoding:
        """Whatever is left to do of it."""
        reads_all = task.speaks or task.is_dialogue or task.prompt_share or worker.reads_references
        parts = task.parts if reads_all or reference_tables(task.metrics) else task.conditions
        tables = [part.table for part in parts] + [TURNS_TABLE] * task.is_dialogue
        tables += family_of(model.config.model).optional_tables
        how = model.digest, model.language, worker.__name__, worker.REVISION
        sources = [*how, *map(data.digests.get, tables)]
        use = Use(task, data.name, MixEntry(task=task.name))
        directory = self.directory / "decode" / use.name
        decoding = Decoding(model.config, use, data.folder, directory, sources.copy, SHARD_SECONDS)
        if decoding.problem():
            if decoding.stamp().get("key", decoding.key) != decoding.key:
                logger.warning(
                    f"{directory} is of another model, data or settings, and is replaced"
                )
            inputs = Inputs(data.folder, language=model.language)
            settings = model.config.decode
            decode_here(decoding, worker(model.decoder, task, settings, inputs, directory).decode)
        return decoding


def _set_name(source: Path) -> str:
    path = Path(os.path.abspath(source))
    name = re.sub(r"[^\w.+@-]+", "_", path.name if path.is_dir() else stem_of(path.name))
    return name.strip("_.+@-")[:60] or "test"


def _check_apart(directory: Path, source: Path) -> None:
    if not source.exists():
        raise UserError(f"{source} does not exist. Name a manifest or a folder.")
    read, written = source.resolve(), directory.resolve()
    if written.is_relative_to(read) or any(read.is_relative_to(written / n) for n in _FOLDERS):
        raise UserError(
            f"the output {directory} overlaps the data {source}, which is only read. "
            "Name a folder elsewhere."
        )


def check_folder(
    directory: Path, source: Path | str, command: str, outputs: Sequence[str] = ()
) -> None:
    """Stops unless the command can work there without harm to the corpus or to a user's files."""
    if isinstance(source, Path):
        _check_apart(directory, source)
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} is a file. Name a folder for the output.")
    if (owner := read_stamp(directory, MARK).get("command")) == command:
        return
    if owner:
        raise UserError(f"{directory} belongs to `speechlm {owner}`. Name another folder.")
    for path in (directory / name for name in (*outputs, *_FOLDERS, RECORD)):
        if path.is_symlink() or path.is_file() or any(path.glob("*")):
            raise UserError(
                f"{path} was not written by `speechlm {command}`, and is not overwritten. "
                "Name another output folder, or move it away."
            )


@contextmanager
def work_folder(
    directory: Path, source: Path | str, command: str, outputs: Sequence[str] = ()
) -> Iterator[WorkFolder]:
    """Locked, for reading a corpus's path or URL. `outputs` are what else is written there."""
    check_folder(directory, source, command, outputs)
    busy = f"another command is writing to {directory}. Wait for it, or name another folder."
    with locked(directory / ".lock", busy=busy):
        if not read_stamp(directory, MARK):
            write_json(directory / MARK, {"command": command})
        yield WorkFolder(directory, located(str(source), directory / "downloads"))
