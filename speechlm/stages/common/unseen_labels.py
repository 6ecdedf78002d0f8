"""A task that reads or writes labels, such as speakers, can be scored only on those it learns."""

import logging
from collections.abc import Iterator
from itertools import chain

from speechlm.errors import UserError
from speechlm.formats.datadir import UNKNOWN_SPEAKER, plain_label
from speechlm.formats.datadir.sorted_table import SortedTable
from speechlm.sequence.task import Part, Task
from speechlm.stages.common.workspace import Workspace
from speechlm.tokenizers.folder import load_tokenizer

logger = logging.getLogger(__name__)


def require_seen_labels(workspace: Workspace) -> None:
    """In one of a task's validation sets, and in one of its test sets."""
    for task in {use.task.name: use.task for use in workspace.train}.values():
        for part in task.parts:
            if workspace.config.tokenizers[part.tokenizer].type == "label":
                for uses in workspace.valid, workspace.test:
                    _check(workspace, task, part, [u.set_name for u in uses if u.task == task])
                _tell_of_spellings(workspace, task, part)


def _tell_of_spellings(workspace: Workspace, task: Task, part: Part) -> None:
    """They are not joined, since `C` and `c` may be two chords."""
    uses = workspace.train + workspace.valid + workspace.test
    first: dict[str, tuple[str, str]] = {}
    for name in dict.fromkeys(use.set_name for use in uses if use.task == task):
        for label in sorted(set(_labels(workspace, name, part.table))):
            other, place = first.setdefault(plain_label(label), (label, name))
            if other != label:
                logger.warning(
                    f"{workspace.data / name / part.table} has {label!r}, and {place} {other!r}. "
                    f"{task.name} takes them for two labels. If they are one, spell them alike."
                )
                return


def _check(workspace: Workspace, task: Task, part: Part, sets: list[str]) -> None:
    held_out = {label for name in sets for label in _labels(workspace, name, part.table)}
    is_given = part in task.conditions
    # As a condition it stands for every other speaker, but it is never a right answer.
    usable = held_out - {UNKNOWN_SPEAKER}
    usable |= {UNKNOWN_SPEAKER} if is_given and part.table == "utt2spk" else set()
    if not held_out or not usable.isdisjoint(_learnt(workspace, part)):
        return
    table = workspace.data / sets[0] / part.table
    if held_out == {UNKNOWN_SPEAKER}:
        raise UserError(f"{table} names no speakers, which the task {task.name} needs. Add them.")
    instead = f", or take {part.table} out of tasks.{task.name}.conditions" if is_given else ""
    raise UserError(
        f"no value of {table}, such as {min(held_out)!r}, is in the training data, so the task "
        f"{task.name} cannot be scored there. If stage 1 drew whole speakers for that set, pass "
        f"--local_data_opts --share-speakers. Otherwise name sets that share values{instead}."
    )


def _labels(workspace: Workspace, set_name: str, table: str) -> Iterator[str]:
    rows = SortedTable(workspace.set_dir(set_name) / table).rows()
    return (workspace.as_learnt(table, key, value) for key, value in rows if value)


def _learnt(workspace: Workspace, part: Part) -> Iterator[str]:
    inherited = workspace.inherited_tokenizer(part.tokenizer)
    own = (_labels(workspace, *source) for source in workspace.tokenizer_sources[part.tokenizer])
    return chain(load_tokenizer(inherited).labels if inherited else (), *own)
