"""A task that reads or writes labels, such as speakers, can be scored only on those it learns."""

from collections.abc import Iterator
from itertools import chain

from speechlm.errors import UserError
from speechlm.formats.datadir import UNKNOWN_SPEAKER
from speechlm.formats.datadir.sorted_table import SortedTable
from speechlm.sequence.task import Part, Task
from speechlm.stages.common.workspace import Workspace
from speechlm.tokenizers.folder import load_tokenizer


def require_seen_labels(workspace: Workspace) -> None:
    """In one of a task's validation sets, and in one of its test sets."""
    for task in {use.task.name: use.task for use in workspace.train}.values():
        for part in task.parts:
            if workspace.config.tokenizers[part.tokenizer].type == "label":
                for uses in workspace.valid, workspace.test:
                    _check(workspace, task, part, [u.set_name for u in uses if u.task == task])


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
