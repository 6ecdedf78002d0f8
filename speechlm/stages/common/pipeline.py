"""The stages in order.

Each module has `problem`, which tells why later stages cannot use its output, and `execute`, which
is called unless the stage is up to date. One that may have work to do even without a problem has
`is_up_to_date` too. One that a later --stage goes back to, once mended, has `is_outdated`.
"""

import importlib
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from types import ModuleType

from speechlm.errors import UserError
from speechlm.formats.datadir.tables import read_table
from speechlm.stages.common import experiment, jobs, recall
from speechlm.stages.common.run import Run
from speechlm.stages.common.stamps import REVISIONS, read_stamp
from speechlm.storage import locked, read_json

logger = logging.getLogger(__name__)

STAGES = tuple(REVISIONS)
TRAIN, EXPORT, DECODE, SCORE = (STAGES.index(n) + 1 for n in ("train", "export", "decode", "score"))
# These prepare for their jobs, start them, and gather the results. The others are one job.
_START_THEIR_OWN_JOBS = "tokenize", "train", "decode"


def module(number: int) -> ModuleType:
    return importlib.import_module(f"speechlm.stages.s{number}_{STAGES[number - 1]}")


def with_earlier_tests(run: Run) -> Run:
    """A set that was scored before stays among the results, while it needs no decoding again."""
    asked = {use.set_name for use in run.workspace().test}
    earlier = {name.partition("/")[2] for name in read_stamp(run.results, "results.json")}
    for name in sorted(earlier - asked):
        data = replace(run.config.data, more_test_sets=(*run.config.data.more_test_sets, name))
        wider = replace(run, config=replace(run.config, data=data))
        with suppress(UserError, OSError, KeyError):  # Its data, tokens or model are gone.
            decodings = module(DECODE).decodings(wider, wider.workspace())
            is_current = not any(one.problem() for one in decodings if one.use.set_name == name)
            run = wider if is_current and (run.workdir / "data" / name).is_dir() else run
    return run


def first_outdated(run: Run, first: int) -> int:
    """The earliest stage before `first` whose output an earlier revision made; else `first`."""
    for number in range(1, first):
        if hasattr(module(number), "is_outdated") and module(number).is_outdated(run):
            return number
    return first


def check_earlier(run: Run, first: int, start: int = 1) -> None:
    for number in range(start, first):
        if problem := module(number).problem(run):
            raise UserError(
                f"{problem}. Run stage {number} ({STAGES[number - 1]}) first: --stage {number}"
            )


def _lock(run: Run, number: int) -> AbstractContextManager[None]:
    if number < TRAIN:
        return locked(run.workdir / "dump" / ".lock")  # Several configs share dump/; they queue.
    return nullcontext() if number == TRAIN else experiment.lock(run.experiment)


def _is_up_to_date(run: Run, number: int) -> bool:
    stage = module(number)
    if run.decode_tag and number == EXPORT:  # The export keeps its own decoding settings.
        return not stage.problem(run)
    return stage.is_up_to_date(run) if hasattr(stage, "is_up_to_date") else not stage.problem(run)


def up_to_date_until(run: Run, start: int) -> int:
    """The last of the run's stages before one that has work to do."""
    for number in range(start, run.last_stage + 1):
        try:
            with _lock(run, number):
                if not _is_up_to_date(run, number):
                    return number - 1
        except (UserError, OSError):
            return number - 1  # The stage tells of it, in its own log.
    return run.last_stage


def execute(run: Run, number: int) -> int:
    """Returns the exit status of a stage that is launched as one job. Other failures raise."""
    with _lock(run, number):
        if _is_up_to_date(run, number):
            logger.info("up to date")
            return 0
        if run.decode_tag and number >= DECODE:
            recall.remember_tag(run)
        if run.launch is None or STAGES[number - 1] in _START_THEIR_OWN_JOBS:
            module(number).execute(run)
        else:
            return jobs.run_one(run.launch)
    return 0


def summary(run: Run) -> Iterator[str]:
    """The lines with which a run ends."""
    if run.last_stage >= SCORE:
        from speechlm.scoring.report.summary import summary_lines

        for use in run.workspace().test:
            folder = run.decoded / use.name
            if use.task.name == "tts" and (folder / "wav.scp").is_file():
                texts = read_table(
                    run.workdir / "dump" / use.set_name / use.task.conditions[-1].table
                )
                for key, path in list(read_table(folder / "wav.scp").items())[:1]:
                    yield f'Play this to hear it say "{texts.get(key, key)}": {folder / path}'
        yield f"Report: {run.results / 'report.html'}"
        yield from summary_lines(read_json(run.results / "results.json"))
    if run.last_stage > TRAIN:
        yield f"Model: {run.experiment / 'model'}"
