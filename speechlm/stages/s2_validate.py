"""Stage 2: check each set, and write what is usable to dump/<set>/."""

import logging
import os
import shutil
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.datadir import known_modality
from speechlm.formats.datadir.fingerprint import fingerprint
from speechlm.formats.datadir.overlap import CLIPS_SUFFIX
from speechlm.formats.datadir.sorted_table import SortedTable
from speechlm.formats.datadir.tables import (
    REJECTED_FILE,
    Rejection,
    read_rejections,
    write_rejections,
)
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.spool import spilling_near
from speechlm.sequence.task import TURNS_TABLE
from speechlm.stages import s1_prepare
from speechlm.stages.common.run import Run
from speechlm.stages.common.stamps import REVISIONS, STAMP, is_of_earlier_revision, read_stamp
from speechlm.stages.common.workspace import EARLIER, Workspace
from speechlm.storage import damage, digest, seal, staged, staged_dir, write_json

logger = logging.getLogger(__name__)

_BESIDE_TABLES = STAMP, REJECTED_FILE, TURNS_TABLE, "ids", "utt2dur", "segments"
_LEAK = "it equals a validation or test item"


def is_outdated(run: Run) -> bool:
    """Whether an earlier revision checked one of the sets."""
    return any(_is_old(run.workdir / "dump" / name) for name in run.workspace().sets)


def _is_old(folder: Path) -> bool:
    return is_of_earlier_revision(read_stamp(folder), "validate")


def _inputs(workspace: Workspace, name: str) -> dict[str, Any]:
    # The root is where Kaldi users expect relative paths to start.
    with spilling_near(workspace.dump):
        data = fingerprint(workspace.data / name, workspace.root)
    return {"data": data, "held_out": any(use.set_name == name for use in workspace.test)}


def _problem(workspace: Workspace, name: str, inputs: dict[str, Any]) -> str | None:
    folder = workspace.dump / name
    if not ((stamp := read_stamp(folder)) and (folder / REJECTED_FILE).is_file()):
        return f"{folder} is missing"
    if stamp.get("inputs") != inputs:
        return f"{workspace.data / name}, or its audio, has changed since it was checked"
    return damage(folder, stamp.get("files", {}))


def problem(run: Run) -> str | None:
    workspace = run.workspace()
    for name in workspace.sets:
        if found := _problem(workspace, name, _inputs(workspace, name)):
            return found
    if workspace.begun is None and is_outdated(run):
        return f"stage 2 has been mended since {workspace.dump} was made"
    return None


def is_up_to_date(run: Run) -> bool:
    if is_outdated(run) or problem(run):
        return False
    _check_against_config(run.workspace())
    return True


def execute(run: Run) -> None:
    workspace = run.workspace()
    for name in workspace.sets:
        inputs = _inputs(workspace, name)
        if _problem(workspace, name, inputs) or _is_old(workspace.dump / name):
            _validate(run, workspace, name, inputs)
    _check_against_config(run.workspace())


def _check_against_config(workspace: Workspace) -> None:
    for use in workspace.train + workspace.valid + workspace.test:
        workspace.parts(use)  # Stops if the set lacks a table that the task needs.
    if not workspace.kept:
        for use in workspace.train + workspace.valid:
            for part in workspace.parts(use):
                table = Path(use.set_name, part.table)
                workspace.family.check_table(part, workspace.dump / table, workspace.data / table)
    _list_leaks(workspace)


def _list_leaks(workspace: Workspace) -> None:
    """In each training set's rejected.tsv, what equals an item that is now held out."""
    for name in sorted(workspace.training_sets):
        found: dict[str, Rejection] = {}
        for use in (use for use in workspace.train if use.set_name == name):
            twins = workspace.equal_to_held_out(use)
            for key in sorted(workspace.left_out(use) & twins.keys()):
                reason = f"{_LEAK} ({twins[key]})"
                found.setdefault(key, Rejection(key, use.task.parts[0].table, reason))
            if len(workspace.left_out(use)) == workspace.set_stamp(name)["ids"]:
                raise UserError(
                    f"every utterance of {workspace.data / name} equals a validation or test item, "
                    f"such as {min(twins.values())}, so {use.task.name} has nothing to train on. "
                    f"Give other sets. To score on training data, name it: --valid_set {name} "
                    f"--test_sets {name}"
                )
        listed = read_rejections(path := workspace.dump / name / REJECTED_FILE)
        others = [one for one in listed if not one.reason.startswith(_LEAK)]
        added = found.keys() - {one.id for one in others}
        if (wanted := sorted([*others, *map(found.__getitem__, added)])) != sorted(listed):
            write_rejections(path, wanted)
            if added:
                logger.info(
                    f"{name}: {len(added)} utterance(s) equal a validation or test item, and are "
                    f"left out of training; see {path}"
                )


def _validate(run: Run, workspace: Workspace, name: str, inputs: dict[str, Any]) -> None:
    folder = workspace.dump / name
    _check_is_ours(folder)
    with staged_dir(folder) as output:
        report = validate_dir(
            workspace.data / name,
            output,
            held_out=inputs["held_out"],
            jobs=run.nj,
            root=workspace.root,
        )
        turns = SortedTable(output / TURNS_TABLE).rows() if TURNS_TABLE in report.digests else []
        stamp = {
            "revision": REVISIONS["validate"],
            "inputs": inputs,
            "digests": report.digests,
            "ids": len(SortedTable(output / "ids")),
            "turns": sorted({turn for _, line in turns for turn in line.split()}),
            "earlier": _keep_earlier(run, folder, inputs["data"], report.digests),
            "files": seal(output, set(os.listdir(output)) - {REJECTED_FILE}),
        }
        write_json(output / STAMP, stamp)
    logger.info(f"{name}: {report.utterances} utterances, {report.seconds / 60:.1f} minutes")
    if report.rejected:
        fate = "still decoded and scored" if inputs["held_out"] else "left out of what needs them"
        logger.warning(
            f"{name}: {len(report.rejected)} more are listed in {folder / REJECTED_FILE}, "
            f"and {fate}."
        )


def _check_is_ours(folder: Path) -> None:
    names = sorted(os.listdir(folder)) if folder.is_dir() else [""] * folder.exists()
    is_ours = STAMP in names or {"ids", "utt2dur", REJECTED_FILE} <= set(names)
    for name in names:
        is_known = name in _BESIDE_TABLES or known_modality(name.removesuffix(CLIPS_SUFFIX))
        if not (is_ours and (is_known or name.endswith(".partial"))):
            raise UserError(
                f"{folder / name} was not written by speechlm, and stage 2 would replace its "
                "folder. Move it away, or choose another --workdir."
            )


def _keep_earlier(run: Run, folder: Path, data: str, digests: dict[str, str]) -> list[str]:
    """If the user has not changed the set, keep what it was, for experiments begun with it."""
    old = read_stamp(folder)
    if not old or old["digests"] == digests:
        return old.get("earlier", [])
    was = old["inputs"]["data"]
    if was != data and s1_prepare.mended(run, folder.name) != [was, data]:
        return []
    name = f"{folder.name}-{digest(old['digests'])}"
    with staged(folder.with_name(EARLIER) / name) as partial:
        shutil.copytree(folder, partial)
    return [name, *old.get("earlier", [])]
