"""`speechlm evaluate`: a model's outputs for a corpus, and their scores where it has references."""

import logging
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from speechlm.config.score import check_scoring, reference_tables
from speechlm.errors import UserError
from speechlm.formats.datadir import DIALOGUE_FILE
from speechlm.formats.datadir.output_dir import guarded_outputs
from speechlm.formats.datadir.sorted_table import SortedTable
from speechlm.formats.readers.field_names import CHOSEN_COLUMNS
from speechlm.models.folder import is_foreign
from speechlm.scoring.experiment import score_experiment
from speechlm.scoring.report.summary import About, summary_lines
from speechlm.sequence.task import TURNS_TABLE, Task
from speechlm.stages import s8_score
from speechlm.stages.common import provenance
from speechlm.stages.common.run import Run
from speechlm.stages.common.translations import require_translation
from speechlm.stages.s7_decode import Decoding
from speechlm.stages.standalone.model import NamedModel
from speechlm.stages.standalone.work import CheckedSet, WorkFolder, work_folder
from speechlm.storage import read_json

logger = logging.getLogger(__name__)

# A published model has these sections only at their defaults, which say nothing about it.
_OF_TRAINING = "seed", "data", "tasks", "tokenizers", "model", "augment", "train"


def evaluate(
    model: NamedModel,
    source: Path | str,
    output: Path,
    task_names: Sequence[str] = (),
    split: str | None = None,
) -> Iterator[str]:
    """Yields the lines with which the command ends. With no names, every task that can run."""
    named = list(map(model.task, dict.fromkeys(task_names)))
    with work_folder(output, source, "evaluate", s8_score.OUTPUTS) as work:
        data = work.check(held_out=True, split=split)
        for task in named:
            if lacking := _lacking(model, task, data):
                raise UserError(_refusal(source, data, {task.name: lacking}))
        tasks = named or _possible_tasks(model, source, data)
        scored = [task for task in tasks if _has_references(task, data)]
        for task in scored:
            require_translation(task, data.digests, source)
        check_scoring(
            model.config.score, {one.name: model.config.tasks[one.name] for one in scored}
        )
        decodings = {task.name: work.decode(model, data, task) for task in tasks}
        with guarded_outputs([output]) as [fresh]:  # This also clears earlier scores away.
            if scored:
                _score(model, work, [decodings[task.name] for task in scored], split, fresh)
    for task in tasks:
        table = decodings[task.name].directory / ("wav.scp" if task.speaks else "text")
        why = "" if task in scored else f" (no score: the data has no {task.targets[-1].table})"
        yield f"Outputs of {task.name}: {table}{why}"
    if scored:
        yield f"Report: {output / 'report.html'}"
        yield from summary_lines(read_json(output / "results.json"))


def _has_references(task: Task, data: CheckedSet) -> bool:
    table = task.targets[-1].table
    if table == "utt2spk":  # Without speakers, `prepare` makes each utterance its own.
        return any(key != speaker for key, speaker in SortedTable(data.folder / table).rows())
    return task.is_dialogue or table in data.digests


def _lacking(model: NamedModel, task: Task, data: CheckedSet) -> list[str]:
    """The tables without which the task cannot run."""
    if task.is_dialogue:
        return [] if TURNS_TABLE in data.digests else [DIALOGUE_FILE]
    parts = list(task.conditions)
    if model.decoder.languages:  # It identifies the language.
        parts = [part for part in parts if part.modality != "label"]
    if task.prompt_share or "masked" in reference_tables(task.metrics).values():
        parts.append(task.targets[-1])
    return [part.table for part in parts if part.table not in data.digests]


def _possible_tasks(model: NamedModel, source: Path | str, data: CheckedSet) -> list[Task]:
    mix = model.config.data.mix
    tested = [entry.task for entry in mix if entry.test_sets != ()] or [one.task for one in mix]
    every = list(map(model.task, dict.fromkeys(tested)))
    lacking = {task.name: _lacking(model, task, data) for task in every}
    chosen: list[Task] = []
    for task in (task for task in every if not lacking[task.name]):
        # As asr and st do. The references can be right for only one.
        if twin := next((one for one in chosen if one.parts == task.parts), None):
            logger.info(f"The task is {twin.name}. For {task.name}, add --task {task.name}.")
        else:
            chosen.append(task)
    if not chosen:
        raise UserError(_refusal(source, data, lacking))
    return chosen


def _refusal(source: Path | str, data: CheckedSet, lacking: dict[str, list[str]]) -> str:
    needs = "; ".join(f"{task} needs {' and '.join(tables)}" for task, tables in lacking.items())
    return (
        f"{source} lacks what the model reads: {needs}. It has {', '.join(data.digests)}. "
        "Add the table, or a column for it, or choose another --task."
    )


def _score(
    model: NamedModel, work: WorkFolder, decodings: list[Decoding], split: str | None, folder: Path
) -> None:
    workdir, corpus = work.directory.resolve(), work.source.resolve()
    run = Run(config=model.config, workdir=workdir, experiment=workdir, corpus=corpus)
    redact, data = provenance.redactor(run), decodings[0].checked
    words = ["--task " + shlex.quote(one.use.task.name) for one in decodings]
    words += [f"--split {split}"] if split else []
    words += [f"--language {model.language}"] if model.language else []
    words += ["--column " + shlex.quote(one) for one in CHOSEN_COLUMNS.get().options]
    words += ["--set " + shlex.quote(redact(one)) for one in model.overrides]
    name = shlex.quote(model.name) if model.is_on_hub else '"$MODEL"'
    command = " ".join(["speechlm evaluate", name, '"$CORPUS" --output "$WORKDIR"', *words])
    facts = {"command": command, "$MODEL": f"{model.label}, with the hash {model.digest}"}
    if model.is_on_hub:
        del facts["$MODEL"]
    about = About(
        title=f"{model.label} on {data.name}",
        facts=facts | {"$CORPUS": "the data", "$WORKDIR": "a new folder"} | provenance.software(),
        config=provenance.shown_config(run, _OF_TRAINING if is_foreign(model.name) else ()),
        redact=redact,
    )
    common = {"model": model.label, "command": command}
    common |= {"language": model.language} if model.language else {}
    decoded = [s8_score.decoded_set(one, s8_score.set_facts(one, {}) | common) for one in decodings]
    score_experiment(
        folder,
        decoded,
        s8_score.score_settings(run),
        data_dirs={data.name: data},
        about=about,
        model=model.decoder.folder.directory,
    )
