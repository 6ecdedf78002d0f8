"""Stage 8: results.json, RESULTS.md and report.html."""

import logging
import platform
import subprocess
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path

from speechlm.config import to_plain
from speechlm.formats.tables import read_table, write_table
from speechlm.sequence.task import TURNS_TABLE
from speechlm.stages import experiment
from speechlm.stages.decode import Decoding, decodings
from speechlm.stages.run import Run
from speechlm.stages.workspace import Workspace, read_stamp
from speechlm.storage import digest, write_json

logger = logging.getLogger(__name__)

STAMP = ".scored.json"
OUTPUTS = "results.json", "RESULTS.md", "report.html", "statistics.npz"


def key(run: Run) -> str:
    workspace, inputs = run.workspace(), []
    for decoding in decodings(run, workspace):
        use, tables = decoding.use, sorted(decoding.directory.glob("*"))
        # Times too, since a user may have mended a hypothesis by hand.
        times = [path.stat().st_mtime_ns for path in tables if path.is_file()]
        references = workspace.table_digests(use.set_name)
        inputs.append([use.name, decoding.key, times, use.task.metrics, references])
    return digest([inputs, to_plain(run.config.score)])


def problem(run: Run) -> str | None:
    is_there = all((run.experiment / name).is_file() for name in OUTPUTS)
    if is_there and read_stamp(run.experiment, STAMP).get("key") == key(run):
        return None
    return f"{run.experiment} has no scores for the current hypotheses and references"


def execute(run: Run) -> None:
    if problem(run) is None:
        logger.info("up to date")
        return
    from speechlm.scoring.experiment import DecodedSet, score_experiment

    workspace, decoded = run.workspace(), []
    for decoding in decodings(run, workspace):
        task, target = decoding.use.task, decoding.use.task.targets[-1]
        inputs = {part.modality: part.table for part in task.conditions if not task.is_dialogue}
        references = workspace.dump / decoding.use.set_name
        if task.is_dialogue:
            references = _write_last_turns(workspace, decoding)
        decoded.append(
            DecodedSet(
                task=task.name,
                set_name=decoding.use.set_name,
                metrics=task.metrics,
                directory=decoding.directory,
                references=references,
                target_file="text" if task.is_dialogue else target.table,
                input_audio_file=inputs.get("audio"),
                input_text_file=inputs.get("text"),
                sample_rate=_sample_rate(decoding),
            )
        )
    with chdir(workspace.root):
        score_experiment(
            run.experiment,
            decoded,
            run.config.score,
            data_dirs={name: workspace.dump / name for name in workspace.sets},
            provenance=_provenance(run, workspace),
        )
    write_json(run.experiment / STAMP, {"key": key(run)})


def _sample_rate(decoding: Decoding) -> int | None:
    """Of the speech that stage 7 made, if any. Opening the tokenizer to ask can be slow."""
    import soundfile

    clips = (
        path
        for name in ("resynthesized", "wav")
        for path in decoding.directory.glob(f"{name}/*.wav")
    )
    return next((soundfile.info(path).samplerate for path in clips), None)


def _write_last_turns(workspace: Workspace, decoding: Decoding) -> Path:
    """A dialogue's reference is the assistant's last turn, if that is text."""
    source, folder = workspace.dump / decoding.use.set_name, decoding.directory / "references"
    texts, layouts = read_table(source / "dialogue_text"), read_table(source / TURNS_TABLE)
    references = {}
    for dialogue in decoding.ids:
        turns = decoding.use.task.turns(dialogue, layouts.get(dialogue, ""))
        references[dialogue] = texts.get(turns[-1][1], "") if turns else ""
    write_table(folder / "text", references)
    return folder


def _provenance(run: Run, workspace: Workspace) -> dict[str, str]:
    packages = "speechlm", "torch", "deepspeed", "transformers", "sentencepiece", "numpy"
    versions = [f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in packages)]
    hashes = dict(experiment.read_record(run.experiment)["data"])
    for use in workspace.test:
        tables = workspace.table_digests(use.set_name)
        hashes |= {
            f"{use.set_name}/{p.table}": tables[p.table]
            for p in use.task.parts
            if p.table in tables
        }
    return {
        "command": run.command,
        "commit": _commit(Path(__file__).parent),
        "versions": ", ".join(versions),
        "data hashes": ", ".join(f"{name} {value}" for name, value in sorted(hashes.items())),
    }


def _commit(folder: Path) -> str:
    command = ["git", "-C", str(folder), "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown: not run from a git checkout"
