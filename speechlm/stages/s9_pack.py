"""Stage 9: one archive with the model, its results and a model card."""

import gzip
import io
import logging
import tarfile
from pathlib import Path
from typing import IO

from speechlm.models.folder import ModelFolder
from speechlm.scoring.report.summary import as_markdown
from speechlm.sequence.task import resolve_task
from speechlm.stages import s6_export, s8_score
from speechlm.stages.common import provenance
from speechlm.stages.common.run import Run
from speechlm.stages.common.stamps import REVISIONS, read_stamp
from speechlm.storage import damage, digest, seal, staged, write_json

logger = logging.getLogger(__name__)

STAMP = ".packed.json"

CONSENT = "It can speak in real people's voices. Use a voice only with its owner's consent."
USAGE = {
    "asr": "speechlm transcribe model recording.wav",
    "tts": 'speechlm speak model "TEXT" --output speech.wav',
    "tts_prompt": 'speechlm speak model "TEXT" --prompt voice.wav --output speech.wav',
}


def archive_path(run: Run) -> Path:
    return run.experiment / f"{run.experiment.name}.tar.gz"


def _members(run: Run) -> list[str]:
    """Not report.html, which holds audio and transcripts; nor what a user has put in model/."""
    return [
        *(f"model/{name}" for name in s6_export.exported_files(run)),
        "results.json",
        "RESULTS.md",
    ]


def _key(run: Run) -> str:
    statuses = {name: (run.experiment / name).stat() for name in _members(run)}
    files = {name: [status.st_size, status.st_mtime_ns] for name, status in statuses.items()}
    return digest([REVISIONS["pack"], s8_score.key(run), files])


def problem(run: Run) -> str | None:
    stamp = read_stamp(run.experiment, STAMP)
    if stamp.get("key") != _key(run):
        return "there is no current archive"
    return damage(run.experiment, stamp["files"])


def execute(run: Run) -> None:
    archive, time = archive_path(run), int((run.experiment / "RESULTS.md").stat().st_mtime)
    with (
        staged(archive) as partial,
        partial.open("wb") as file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):

        def add(name: str, content: IO[bytes]) -> None:
            entry = tarfile.TarInfo(f"{run.experiment.name}/{name}")  # Mode 644, and no owner.
            entry.size, entry.mtime = content.seek(0, io.SEEK_END), time
            content.seek(0)
            tar.addfile(entry, content)

        for name in _members(run):
            with (run.experiment / name).open("rb") as content:
                add(name, content)
        add("README.md", io.BytesIO(_model_card(run).encode()))
    stamp = {"key": _key(run), "files": seal(run.experiment, [archive.name])}
    write_json(run.experiment / STAMP, stamp)
    logger.info(archive)


def _model_card(run: Run) -> str:
    folder = ModelFolder.open(run.experiment / "model")
    model, tasks = folder.config.model, folder.vocabulary.tasks
    tokenizers = [
        f"`{name}` ({folder.config.tokenizers[name].type}, {space.streams} x {space.codebook_size})"
        for name, space in folder.vocabulary.spaces.items()
    ]
    trained_on = ", ".join(use.name for use in run.workspace().train)
    backbone = model.pretrained or f"{model.layers} layers of width {model.hidden_size}"
    averaged = f"the average of step(s) {', '.join(map(str, folder.steps))}"
    lines = [
        f"# {as_markdown(provenance.title(run))}",
        "",
        "A speech language model trained with speechlm.",
        "",
        f"- Trained on: {as_markdown(trained_on or 'nothing more')}",
        f"- Model: {as_markdown(backbone)}; at most {model.max_length} positions",
        f"- Tokenizers: {', '.join(tokenizers)}",
        f"- Weights: {'those of the starting model' if folder.steps == [0] else averaged}",
        "",
        "It knows only what its training data held, whose licence may also bind it.",
        *([CONSENT] if any(resolve_task(task, folder.config).speaks for task in tasks) else []),
        "",
        "## Use",
        "",
        *(f"    {USAGE[task]}" for task in tasks if task in USAGE),
        f'    python: speechlm.SpeechLM.from_pretrained("model").generate("{tasks[0]}", ...)',
        "",
        "#" + (run.experiment / "RESULTS.md").read_text(encoding="utf-8"),
    ]
    return "\n".join(lines)
