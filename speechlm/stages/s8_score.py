"""Stage 8: results.json, RESULTS.md and report.html."""

import os
import random
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from speechlm.config import ScoreConfig, to_plain
from speechlm.formats.audio import AudioSource
from speechlm.formats.datadir.sorted_table import SortedAudioTable, SortedTable
from speechlm.formats.datadir.tables import REJECTED_FILE, read_table, write_table
from speechlm.formats.transcript import Word
from speechlm.registry import METRICS
from speechlm.sequence.task import TURN_TABLES, TURNS_TABLE, Task
from speechlm.stages.common import provenance
from speechlm.stages.common.record import read_record
from speechlm.stages.common.run import Run
from speechlm.stages.common.stamps import REVISIONS, is_of_earlier_revision, read_stamp
from speechlm.stages.common.workspace import Workspace
from speechlm.stages.s7_decode import Decoding, decodings
from speechlm.storage import damage, digest, file_digest, file_status, seal, write_json

if TYPE_CHECKING:
    from speechlm.scoring.decoded_set import DecodedSet, Turn

STAMP = ".scored.json"
OUTPUTS = "results.json", "RESULTS.md", "report.html", "statistics.npz"
_JUDGES = "judge", "speaker_model"
_SAMPLED_CLIPS = 20_000


def key(run: Run) -> str:
    workspace, settings = run.workspace(), score_settings(run)
    files = [run.experiment / name for name in ("metrics.jsonl", REJECTED_FILE)]
    files += [workspace.dump / name / REJECTED_FILE for name in workspace.sets]
    sets = []
    for decoding in decodings(run, workspace):
        use = decoding.use
        sets.append(
            [use.name, decoding.key, use.task.metrics, workspace.table_digests(use.set_name)]
        )
        sets[-1] += filter(None, (METRICS[name].code_digest() for name in use.task.metrics))
        if _voice_file(use.task):  # Training may not have read who speaks.
            sets[-1] += [workspace.table_digests(one.set_name) for one in workspace.train]
        files += sorted(decoding.directory.glob("*"))  # A user may have mended a hypothesis.
    contents = [file_digest(path) for path in files if path.is_file()]
    folders = [name for key in _JUDGES if (name := getattr(settings, key)) and os.path.isdir(name)]
    judge = [path for name in folders for path in sorted(Path(name).iterdir())]
    plain = to_plain(settings)
    if not settings.metrics:  # As in the stamps of releases without that key.
        del plain["metrics"]
    how = plain, [file_status(str(path)).hex() for path in judge]
    run_itself = read_record(run.experiment), provenance.title(run), provenance.Command(run).text
    return digest([REVISIONS["score"], sets, contents, how, run_itself])


def is_outdated(run: Run) -> bool:
    return is_of_earlier_revision(read_stamp(run.results, STAMP), "score")


def problem(run: Run) -> str | None:
    stamp = read_stamp(run.results, STAMP)
    if stamp.get("key") != key(run):
        return f"{run.results} has no scores for the current hypotheses and references"
    return damage(run.results, stamp["files"])


def execute(run: Run) -> None:
    from speechlm.scoring.experiment import score_experiment
    from speechlm.scoring.report.summary import About

    workspace, record = run.workspace(), read_record(run.experiment)
    command, settings = provenance.Command(run), score_settings(run)
    common = _training_facts(run, workspace) | {"command": command.text}
    decoded = [
        decoded_set(one, set_facts(one, workspace.leaks(one.use)) | common, workspace.root)
        for one in decodings(run, workspace)
    ]
    about = About(
        title=provenance.title(run),
        facts={
            "command": command.text,
            **{f"${name}": meaning for name, meaning in command.placeholders.items()},
            **provenance.software(),
        },
        config=provenance.shown_config(run),
        best_steps=record["best_steps"],
        redact=provenance.redactor(run),
    )
    data_dirs = {name: workspace.dump / name for name in workspace.sets}
    score_experiment(
        run.experiment, decoded, settings, data_dirs=data_dirs, about=about, output=run.results
    )
    stamp = {"revision": REVISIONS["score"], "key": key(run)}
    write_json(run.results / STAMP, stamp | {"files": seal(run.results, OUTPUTS)})


def score_settings(run: Run) -> ScoreConfig:
    """With a judge's folder looked for where the models of other settings are."""
    score = run.config.score

    def found(judge: str | None) -> Any:
        return str(path) if judge and (path := run.find(judge)).is_dir() else judge

    return replace(score, **{key: found(getattr(score, key)) for key in _JUDGES})


def decoded_set(
    decoding: Decoding, facts: dict[str, Any], root: Path | None = None
) -> "DecodedSet":
    from speechlm.scoring.decoded_set import DecodedSet

    task = decoding.use.task
    inputs = {part.modality: part.table for part in task.conditions if not task.is_dialogue}
    folder, turns = _conversations(decoding, root) if task.is_dialogue else (decoding.checked, {})
    streams = decoding.config.tasks[task.name].streaming is not None
    return DecodedSet(
        task=task.name,
        set_name=decoding.use.set_name,
        metrics=task.metrics,
        directory=decoding.directory,
        references=folder,
        target_file="text" if task.is_dialogue else task.targets[-1].table,
        input_audio_file=inputs.get("audio"),
        input_text_file=inputs.get("text"),
        sample_rate=_sample_rate(decoding),
        facts=facts,
        root=root,
        word_times=partial(_word_times, decoding, root) if streams else None,
        turns=turns,
        voice_file=_voice_file(task),
        training_clips=partial(_training_clips, decoding, root) if root else list,
    )


def _voice_file(task: Task) -> str | None:
    from speechlm.scoring.decoded_set import PROMPT_TABLE, SPEAKER_TABLE

    tables = {part.table for part in task.conditions} if task.speaks else set()
    return next((name for name in (PROMPT_TABLE, SPEAKER_TABLE) if name in tables), None)


def _training_clips(decoding: Decoding, root: Path) -> list[tuple[str, AudioSource]]:
    """Of the speech that its task learnt to make, and so none that equals a held-out clip."""
    from speechlm.scoring.decoded_set import SPEAKER_TABLE, named_speakers

    workspace, task, clips = Workspace(root, decoding.config), decoding.use.task, []
    for use in workspace.train:
        folder = workspace.dump / use.set_name
        if use.task.name != task.name or not (folder / SPEAKER_TABLE).is_file():
            continue
        table = SortedAudioTable(folder, task.targets[-1].table, root)
        rows = random.Random(0).sample(range(len(table)), min(len(table), _SAMPLED_CLIPS))
        left_out = workspace.left_out(use)
        sources = {key: source for key, source in table.rows(sorted(rows)) if key not in left_out}
        speakers = (row for row in SortedTable(folder / SPEAKER_TABLE).rows() if row[0] in sources)
        clips += [(name, sources[key]) for key, name in named_speakers(speakers).items()]
    return clips


def _word_times(decoding: Decoding, root: Path | None) -> dict[str, list[Word]]:
    from speechlm.stages.common.word_times import SetTimes

    config, use = decoding.config, decoding.use
    source = Workspace(root, config).data / use.set_name if root else None
    times = SetTimes(config, use.task, decoding.checked, root or Path(), source)
    times.find()
    return times.read()


def set_facts(decoding: Decoding, leaks: dict[str, int]) -> dict[str, Any]:
    use, stamp = decoding.use, read_stamp(decoding.checked)
    tables = {part.table for part in use.task.parts} & stamp["digests"].keys()
    return {
        "set_utterances": stamp["ids"],
        **leaks,
        "edited_by_hand": decoding.is_edited(),
        "settings": decoding.settings,
        "data": {f"{use.set_name}/{table}": stamp["digests"][table] for table in sorted(tables)},
    }


def _training_facts(run: Run, workspace: Workspace) -> dict[str, Any]:
    if run.config.trains_nothing:
        return {}
    record = read_record(run.experiment)
    return {
        "training_improved": record["best_steps"] != [0],
        "training_data": dict(sorted(record["data"].items())),
        "validation": {use.name: workspace.leaks(use) for use in workspace.valid},
    }


def _sample_rate(decoding: Decoding) -> int | None:
    """Of the speech that stage 7 made, if any. Opening the tokenizer to ask can be slow."""
    import soundfile

    clips = (
        path
        for name in ("resynthesized", "wav")
        for path in decoding.directory.glob(f"{name}/*.wav")
    )
    return next((soundfile.info(path).samplerate for path in clips), None)


def _conversations(decoding: Decoding, root: Path | None) -> tuple[Path, dict[str, list["Turn"]]]:
    """A folder whose `text` is the assistant's last turns, and what comes before each."""
    from speechlm.scoring.decoded_set import KIND_TABLES, Turn

    source, folder = decoding.checked, decoding.directory / "references"
    texts, turn_lists = read_table(source / TURN_TABLES["text"]), read_table(source / TURNS_TABLE)
    contents = texts | dict(SortedAudioTable(source, TURN_TABLES["audio"], root).rows())
    references, before = {}, {}
    for dialogue in decoding.ids:
        turns = decoding.use.task.turns(dialogue, turn_lists.get(dialogue, ""))
        references[dialogue] = " ".join(texts.get(turns[-1][1], "").split()) if turns else ""
        before[dialogue] = [Turn(part.role, contents.get(key)) for part, key in turns[:-1]]
    write_table(folder / "text", references)
    for name in "utt2spk", *KIND_TABLES:
        write_table(folder / name, read_table(source / name) if (source / name).is_file() else {})
    return folder, before
