"""Stage 2: check each set, and write what is usable to dump/<set>/."""

import logging
import os
import shutil
from collections.abc import Callable
from functools import partial
from itertools import islice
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
    commonest_reason,
    read_rejections,
    write_rejections,
)
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.readers.model_tags import is_tagged
from speechlm.formats.spool import spilling_near
from speechlm.sequence.task import TURNS_TABLE
from speechlm.stages import s1_prepare
from speechlm.stages.common import unsayable
from speechlm.stages.common.run import Run
from speechlm.stages.common.stamps import REVISIONS, STAMP, is_of_earlier_revision, read_stamp
from speechlm.stages.common.translations import require_translation
from speechlm.stages.common.unseen_labels import require_seen_labels
from speechlm.stages.common.uses import Use
from speechlm.stages.common.workspace import EARLIER, Workspace
from speechlm.storage import damage, digest, seal, staged, staged_dir, write_json
from speechlm.text_files import read_lines

logger = logging.getLogger(__name__)

_BESIDE_TABLES = STAMP, REJECTED_FILE, TURNS_TABLE, "ids", "utt2dur", "segments"
_LINES_TO_TELL_BY = 100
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


def needs_check(data: Path, folder: Path, inputs: dict[str, Any]) -> bool:
    return bool(_problem(data, folder, inputs)) or _is_old(folder)


def _problem(data: Path, folder: Path, inputs: dict[str, Any]) -> str | None:
    if not ((stamp := read_stamp(folder)) and (folder / REJECTED_FILE).is_file()):
        return f"{folder} is missing"
    if stamp.get("inputs") == inputs | {"held_out": not inputs.get("held_out")}:
        return f"{data} was checked {'before it was' if inputs['held_out'] else 'as'} a test set"
    if stamp.get("inputs") != inputs:
        return f"{data}, or its audio, has changed since it was checked"
    return damage(folder, stamp.get("files", {}))


def problem(run: Run) -> str | None:
    workspace = run.workspace()
    for name in workspace.sets:
        if found := _problem(
            workspace.data / name, workspace.dump / name, _inputs(workspace, name)
        ):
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
        data, folder, inputs = (
            workspace.data / name,
            workspace.dump / name,
            _inputs(workspace, name),
        )
        if needs_check(data, folder, inputs):
            keep = partial(_keep_earlier, run, folder, inputs["data"])
            check_set(data, folder, inputs, run.nj, workspace.root, keep)
    _check_against_config(run.workspace())


def _check_against_config(workspace: Workspace) -> None:
    for use in workspace.train + workspace.valid + workspace.test:
        workspace.parts(use)  # Stops if the set lacks a table that the task needs.
    if not workspace.kept:
        for use in workspace.train + workspace.valid:
            for part in workspace.parts(use):
                table = Path(use.set_name, part.table)
                workspace.family.check_table(part, workspace.dump / table, workspace.data / table)
        require_seen_labels(workspace)
        for use in workspace.train + workspace.valid + workspace.test:
            tables = workspace.table_digests(use.set_name)
            require_translation(use.task, tables, workspace.data / use.set_name)
            _require_untagged(workspace, use)
    for name in workspace.sets:
        _list_unfit(workspace, name)


def _require_untagged(workspace: Workspace, use: Use) -> None:
    """Stage 1 removes a model's tags, but the user may have filled data/ without it."""
    spoken = unsayable.spoken_tables(use.task)
    if spoken and spoken[0] in workspace.table_digests(use.set_name):
        table = Path(use.set_name, spoken[0])
        for _number, line in islice(read_lines(workspace.dump / table), _LINES_TO_TELL_BY):
            key, _, text = line.partition(" ")
            if is_tagged(text):
                raise UserError(
                    f"{workspace.data / table} has a model's tags, which {use.task.name} would "
                    f"take for words: {key} {text[:60]!r}. `speechlm prepare` removes them from "
                    f"`text`. To learn them, set tasks.{use.task.name}.verbatim: false."
                )


def _unfit(workspace: Workspace, name: str) -> dict[str, Rejection]:
    """What is wrong in a set only for the config's tasks, or beside its other sets."""
    found: dict[str, Rejection] = {}
    for use in (use for use in workspace.train if use.set_name == name):
        twins, left_out = workspace.equal_to_held_out(use), workspace.left_out(use)
        table = use.task.parts[0].table
        own = {key: Rejection(key, table, f"{_LEAK} ({twin})") for key, twin in twins.items()}
        own = _unsayable(workspace, use, testing=False) | own
        found = {key: own[key] for key in left_out & own.keys()} | found
        if len(left_out) == workspace.set_stamp(name)["ids"]:
            raise _nothing_left(workspace, use, twins, found)
    if name not in workspace.training_sets:  # A score is that of the whole set, so these stay.
        for use in (use for use in workspace.valid + workspace.test if use.set_name == name):
            found |= _unsayable(workspace, use, testing=True)
    return found


def _unsayable(workspace: Workspace, use: Use, *, testing: bool) -> dict[str, Rejection]:
    reasons = workspace.unsayable(use, testing=testing).items()
    text, _ = unsayable.spoken_tables(use.task) or ("", "")
    return {key: Rejection(key, text, reason) for key, reason in reasons}


def _nothing_left(
    workspace: Workspace, use: Use, twins: dict[str, str], found: dict[str, Rejection]
) -> UserError:
    name, task = use.set_name, use.task.name
    if len(twins) < len(found):
        return UserError(
            f"{workspace.data / name} leaves {task} nothing to train on. "
            f"{commonest_reason(list(found.values()))} Check its segments and transcripts; if the "
            f"audio is not meant to say the text, set tasks.{task}.verbatim: false."
        )
    return UserError(
        f"every utterance of {workspace.data / name} equals a validation or test item, "
        f"such as {min(twins.values())}, so {task} has nothing to train on. "
        f"Give other sets. To score on training data, name it: --valid_set {name} "
        f"--test_sets {name}"
    )


def _list_unfit(workspace: Workspace, name: str) -> None:
    """In the set's rejected.tsv, in place of what an earlier config found."""
    found, is_training = _unfit(workspace, name), name in workspace.training_sets
    kinds = {unsayable.REASON: "have a transcript that nobody could say in their time"}
    kinds |= {_LEAK: "equal a validation or test item"} if is_training else {}
    listed = read_rejections(path := workspace.dump / name / REJECTED_FILE)
    others = [one for one in listed if not one.reason.startswith(tuple(kinds))]
    added = [found[key] for key in found.keys() - {one.id for one in others}]
    if (wanted := sorted([*others, *added])) != sorted(listed):
        write_rejections(path, wanted)
        fate = "left out of training" if is_training else "still scored"
        for reason, words in kinds.items():
            if count := sum(one.reason.startswith(reason) for one in added):
                logger.info(f"{name}: {count} utterance(s) {words}, and are {fate}; see {path}")


def check_set(
    data: Path,
    folder: Path,
    inputs: dict[str, Any],
    jobs: int,
    root: Path | None = None,
    keep_earlier: Callable[[dict[str, str]], list[str]] = lambda _: [],
) -> None:
    """Write what is usable of `data` to `folder`. `inputs` are its fingerprint and `held_out`."""
    _check_is_ours(folder)
    with staged_dir(folder) as output:
        report = validate_dir(data, output, held_out=inputs["held_out"], jobs=jobs, root=root)
        turns = SortedTable(output / TURNS_TABLE).rows() if TURNS_TABLE in report.digests else []
        stamp = {
            "revision": REVISIONS["validate"],
            "inputs": inputs,
            "digests": report.digests,
            "ids": len(SortedTable(output / "ids")),
            "turns": sorted({turn for _, line in turns for turn in line.split()}),
            "earlier": keep_earlier(report.digests),
            "files": seal(output, set(os.listdir(output)) - {REJECTED_FILE}),
        }
        write_json(output / STAMP, stamp)
    logger.info(f"{data.name}: {report.utterances} utterances, {report.seconds / 60:.1f} minutes")
    if report.rejected:
        fate = "still decoded and scored" if inputs["held_out"] else "left out of what needs them"
        logger.warning(
            f"{data.name}: {len(report.rejected)} more are listed in {folder / REJECTED_FILE}, "
            f"and {fate}."
        )


def _check_is_ours(folder: Path) -> None:
    names = sorted(os.listdir(folder)) if folder.is_dir() else [""] * folder.exists()
    is_ours = STAMP in names or {"ids", "utt2dur", REJECTED_FILE} <= set(names)
    for name in names:
        is_known = name in _BESIDE_TABLES or known_modality(name.removesuffix(CLIPS_SUFFIX))
        if not (is_ours and (is_known or name.endswith(".partial"))):
            raise UserError(
                f"{folder / name} was not written by speechlm, and its folder must be made again. "
                "Move it away, or choose another --workdir or output folder."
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
    with staged(folder.with_name(EARLIER) / name) as copy:
        shutil.copytree(folder, copy)
    return [name, *old.get("earlier", [])]
