"""Telling of the items that training shares with a validation or test set."""

import logging

from speechlm.errors import UserError
from speechlm.formats.datadir.tables import (
    REJECTED_FILE,
    Rejection,
    read_rejections,
    write_rejections,
)
from speechlm.stages.common.uses import Use
from speechlm.stages.common.workspace import Workspace

logger = logging.getLogger(__name__)

REASON = "it equals a validation or test item"


def list_left_out(workspace: Workspace) -> None:
    """In each training set's rejected.tsv, as the present config has it."""
    for name in sorted(workspace.training_sets):
        found: dict[str, Rejection] = {}
        for use in (use for use in workspace.train if use.set_name == name):
            twins = workspace.equal_to_held_out(use)
            for key in sorted(workspace.left_out(use) & twins.keys()):
                reason = f"{REASON} ({twins[key]})"
                found.setdefault(key, Rejection(key, use.task.parts[0].table, reason))
            if len(workspace.left_out(use)) == workspace.set_stamp(name)["ids"]:
                raise UserError(
                    f"every utterance of {workspace.data / name} equals a validation or test item, "
                    f"such as {min(twins.values())}, so {use.task.name} has nothing to train on. "
                    f"Give other sets. To score on training data, name it: --valid_set {name} "
                    f"--test_sets {name}"
                )
        listed = read_rejections(path := workspace.dump / name / REJECTED_FILE)
        others = [one for one in listed if not one.reason.startswith(REASON)]
        added = found.keys() - {one.id for one in others}
        if (wanted := sorted([*others, *map(found.__getitem__, added)])) != sorted(listed):
            write_rejections(path, wanted)
            if added:
                logger.info(
                    f"{name}: {len(added)} utterance(s) equal a validation or test item, and are "
                    f"left out of training; see {path}"
                )


def counts(workspace: Workspace, use: Use) -> dict[str, int]:
    """Training utterances that were left out for equalling its items, and its items trained on."""
    left_out: set[tuple[str, str]] = set()
    seen: set[str] = set()
    for training in workspace.train:
        ids = workspace.left_out(training)
        shared = workspace.shared(training, use)
        if use.set_name not in workspace.training_sets:
            left_out |= {(training.set_name, key) for key in ids & shared.of_training.keys()}
        if not ids.issuperset(shared.of_training):
            seen.update(workspace.shared(training, use, without=ids).of_held_out)
    return {"left_out_of_training": len(left_out), "seen_in_training": len(seen)}
