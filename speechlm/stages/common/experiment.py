"""An experiment's identity: it is never trained in place on other data or settings."""

import itertools
import logging
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from speechlm.config import save_config, to_plain
from speechlm.errors import UserError
from speechlm.models.folder import plugin_classes
from speechlm.stages.common import extension
from speechlm.stages.common.record import (
    CONFIG,
    FORMAT_VERSION,
    RECORD,
    Begun,
    has_begun,
    read_record,
)
from speechlm.stages.common.stamps import REVISIONS
from speechlm.stages.common.workspace import Workspace
from speechlm.storage import locked, write_json
from speechlm.train.checkpoints import Checkpoints

logger = logging.getLogger(__name__)

MOST_SHOWN = 8
_TOKEN_STAGES = "train_tokenizers", "tokenize"
# What stages 5 to 9 write, apart from their logs.
_OUTPUTS = (
    *(CONFIG, "metrics.jsonl", "rejected.tsv", "checkpoints", "model", "decode"),
    *("results.json", "RESULTS.md", "report.html", "statistics.npz"),
)


def lock(experiment: Path) -> AbstractContextManager[None]:
    busy = f"another run is writing to {experiment}. Wait for it, stop it, or use another --tag."
    return locked(experiment / ".lock", busy=busy)


def is_finished(experiment: Path) -> bool:
    best = read_record(experiment).get("best_steps")
    return best is not None and not Checkpoints(experiment / "checkpoints").is_damaged(best)


def check_is_ours(experiment: Path) -> None:
    """The record is written first, so without one nothing there is speechlm's."""
    if read_record(experiment):
        return
    if has_begun(experiment):
        raise UserError(f"{experiment} holds checkpoints but no {RECORD}. Use another --tag.")
    for path in (experiment / name for name in (*_OUTPUTS, f"{experiment.name}.tar.gz")):
        if path.is_file() or any(path.glob("*")):
            raise UserError(
                f"{path} was not written by speechlm, and would be replaced. "
                "Move it away, or choose another --tag or --output-dir."
            )


def check_identity(workspace: Workspace, experiment: Path) -> None:
    check_is_ours(experiment)
    if (begun := workspace.begun) is None:
        return  # Nothing was trained yet, so there is nothing to lose.
    if changes := workspace.changes or _other_inputs(begun, _inputs(workspace)):
        more = [f"and {len(changes) - MOST_SHOWN} more"] if len(changes) > MOST_SHOWN else []
        raise UserError(
            f"{experiment} was trained on other data or settings, and is left as it is:\n  "
            + "\n  ".join(changes[:MOST_SHOWN] + more)
            + f"\nTrain a new experiment with --tag {_free_tag(experiment)} (from stage 5 or "
            "earlier), or undo the change."
        )
    if extension.is_asked_for(workspace):
        extension.check(workspace, experiment)


def _other_inputs(begun: Begun, inputs: dict[str, Any]) -> list[str]:
    return [
        f"{kind}/{name} has changed (hash {then.get(name)}, now {inputs[kind].get(name)})"
        for kind, then in (("data", begun.data), ("tokenizers", begun.tokenizers))
        for name in sorted(then.keys() | inputs[kind].keys())
        if then.get(name) != inputs[kind].get(name)
    ]


def tell_of_mends(workspace: Workspace, experiment: Path) -> None:
    """Says how a new experiment's training data would differ from what this one goes on with."""
    if workspace.kept is None:
        return
    sets = dict.fromkeys(use.set_name for use in workspace.train + workspace.valid)
    mends = [
        f"a mended stage now gives other data for {name}, and so other tokens"
        for name in sets
        if workspace.set_dir(name, testing=False) != workspace.set_dir(name)
    ]
    mends += [
        f"the stage {stage} has been mended, and would now give other tokens"
        for stage in _TOKEN_STAGES
        if workspace.revision(stage) != REVISIONS[stage]
    ]
    mends += [
        f"stage 2 would now leave out {len(ids)} utterance(s) of {use.name}, which equal a "
        "validation or test item"
        for use in workspace.train
        if (ids := workspace.equal_to_held_out(use).keys() - workspace.left_out(use))
    ]
    mends += [
        f"stage 2 would now leave out {len(ids)} utterance(s) of {use.name}, whose transcripts "
        "nobody could say in their time"
        for use in workspace.train
        if (ids := workspace.unsayable(use).keys() - workspace.left_out(use))
    ]
    if mends:
        logger.warning(
            f"{experiment} goes on with the tokens that it began with, but {'; and '.join(mends)}. "
            f"To train afresh, use --tag {_free_tag(experiment)}."
        )


def begin(workspace: Workspace, experiment: Path) -> None:
    """Call with the lock held."""
    check_identity(workspace, experiment)
    if extension.is_asked_for(workspace) or not is_finished(experiment):
        write_json(experiment / RECORD, _inputs(workspace))
        save_config(workspace.config, experiment / CONFIG)


def upgrade(workspace: Workspace, experiment: Path) -> None:
    """A record of version 1 knows no model's hash; it takes those that it first meets."""
    if workspace.kept and read_record(experiment)["format_version"] < FORMAT_VERSION:
        with lock(experiment):
            check_identity(workspace, experiment)
            write_json(experiment / RECORD, read_record(experiment) | _inputs(workspace))


def finish(experiment: Path, best_steps: list[int]) -> None:
    write_json(experiment / RECORD, read_record(experiment) | {"best_steps": best_steps})


def _inputs(workspace: Workspace) -> dict[str, Any]:
    uses, kept = workspace.train + workspace.valid, workspace.kept
    data = {name: value for use in uses for name, value in workspace.input_digests(use).items()}
    for use, table in itertools.product(uses, workspace.family.optional_tables):
        # It is read even where it has no tokens, but was not in earlier releases.
        key = f"{use.set_name}/{table}"
        digests = workspace.table_digests(use.set_name, testing=False)
        if table in digests and (kept is None or key in kept.data):
            data[key] = digests[table]
    code = {name: one.code_digest() for name, one in plugin_classes(workspace.config).items()}
    # So that stages 6 to 9 tell of the longer run, even if its best steps are the same.
    extensions = to_plain(workspace.config.train.extensions)
    return {
        "format_version": FORMAT_VERSION,
        **({"extensions": extensions} if extensions else {}),
        "data": data,
        "tokenizers": workspace.tokenizer_digests(),
        "models": (kept.models if kept else {}) | workspace.model_digests | code,
        "left_out": {
            u.name: sorted(ids) for u in workspace.train if (ids := workspace.left_out(u))
        },
        "revisions": {stage: workspace.revision(stage) for stage in (*_TOKEN_STAGES, "train")},
    }


def _free_tag(experiment: Path) -> str:
    tags = (f"{experiment.name}{number}" for number in itertools.count(2))
    return next(tag for tag in tags if not experiment.with_name(tag).exists())
