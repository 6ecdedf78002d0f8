"""In a manifest with a transcript and a translation, `text` is the transcript."""

import re
from collections.abc import Collection
from pathlib import Path

from speechlm.errors import UserError
from speechlm.sequence.task import Task

_TRANSLATION = re.compile(r"text\.((.+_)?translation(_.+)?|tgt_text)")


def require_translation(task: Task, tables: Collection[str], place: Path | str) -> None:
    """Stop a task that would learn the transcripts, or be scored on them, as translations."""
    if "bleu" not in task.metrics or task.verbatim or task.targets[-1].table != "text":
        return
    unread = set(tables) - {part.table for part in task.parts}
    if "src_text" not in tables and (found := sorted(filter(_TRANSLATION.fullmatch, unread))):
        raise UserError(
            f"{place} has {found[0]}, but the task {task.name} would take `text` for the "
            f"translation. Prepare the corpus with `--column text={found[0].partition('.')[2]}`; "
            f"or, in a recipe, set tasks.{task.name}.targets to [{found[0]}]. If `text` is the "
            "translation, give the other another name."
        )
