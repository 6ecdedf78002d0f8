"""Stage 2: check each set, and write what is usable to dump/<set>/."""

import logging
from contextlib import chdir

from speechlm.formats.fingerprint import fingerprint
from speechlm.formats.overlap import overlap_warnings
from speechlm.formats.sorted_table import SortedTable
from speechlm.formats.spool import spilling_near
from speechlm.formats.tables import REJECTED_FILE
from speechlm.formats.validation import validate_dir
from speechlm.sequence.task import TURNS_TABLE
from speechlm.stages.run import Run
from speechlm.stages.workspace import STAMP, Workspace, read_stamp
from speechlm.storage import staged_dir, write_json

logger = logging.getLogger(__name__)


def _stale(workspace: Workspace) -> dict[str, dict]:
    """The sets to check again, with what they would be made from."""
    held_out = {use.set_name for use in workspace.test}
    stale = {}
    # The root is where Kaldi users expect relative paths to start.
    with spilling_near(workspace.dump), chdir(workspace.root):
        for name in workspace.sets:
            inputs = {"data": fingerprint(workspace.data / name), "held_out": name in held_out}
            if read_stamp(workspace.dump / name).get("inputs") != inputs:
                stale[name] = inputs
    return stale


def problem(run: Run) -> str | None:
    workspace = run.workspace()
    for name in _stale(workspace):
        if not read_stamp(workspace.dump / name):
            return f"{workspace.dump / name} is missing"
        return f"{workspace.data / name}, or its audio, has changed since it was checked"
    return None


def execute(run: Run) -> None:
    workspace = run.workspace()
    stale = _stale(workspace)
    for name, inputs in stale.items():
        with chdir(workspace.root), staged_dir(workspace.dump / name) as output:
            report = validate_dir(
                workspace.data / name, output, held_out=inputs["held_out"], jobs=run.nj
            )
            turns = (
                SortedTable(output / TURNS_TABLE).rows() if TURNS_TABLE in report.digests else []
            )
            stamp = {
                "inputs": inputs,
                "digests": report.digests,
                "ids": len(SortedTable(output / "ids")),
                "turns": sorted({turn for _, line in turns for turn in line.split()}),
            }
            write_json(output / STAMP, stamp)
        logger.info(f"{name}: {report.utterances} utterances, {report.seconds / 60:.1f} minutes")
        if report.rejected:
            fate = "still decoded and scored" if inputs["held_out"] else "left out"
            logger.warning(
                f"{name}: {len(report.rejected)} more are listed in "
                f"{workspace.dump / name / REJECTED_FILE}, and {fate}."
            )
    for use in workspace.train + workspace.valid + workspace.test:
        workspace.parts(use)  # Stops if the set lacks a table that the task needs.
    pairs = {
        (train.set_name, test.set_name)
        for train in workspace.train
        for test in workspace.test
        if train.task == test.task and stale.keys() & {train.set_name, test.set_name}
    }
    for train, test in sorted(pairs):
        with spilling_near(workspace.dump):
            warnings = overlap_warnings(workspace.dump / train, workspace.dump / test)
        for warning in warnings:
            logger.warning(warning)
    if not stale:
        logger.info("up to date")
