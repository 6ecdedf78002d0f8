"""Stage 9: one archive with the model, its results and a model card."""

import io
import logging
import tarfile
from pathlib import Path

from speechlm.model.folder import HEADER, ModelFolder
from speechlm.stages import score
from speechlm.stages.run import Run
from speechlm.stages.workspace import read_stamp
from speechlm.storage import digest, file_digest, staged, write_json

logger = logging.getLogger(__name__)

STAMP = ".packed.json"

USAGE = {
    "asr": "speechlm transcribe model recording.wav",
    "tts": 'speechlm speak model "TEXT" --output speech.wav',
    "tts_prompt": 'speechlm speak model "TEXT" --prompt voice.wav --output speech.wav',
}


def archive_path(run: Run) -> Path:
    return run.experiment / f"{run.experiment.name}.tar.gz"


def _key(run: Run) -> str:
    return digest([score.key(run), file_digest(run.experiment / "model" / HEADER)])


def problem(run: Run) -> str | None:
    is_current = read_stamp(run.experiment, STAMP).get("key") == _key(run)
    return None if is_current and archive_path(run).is_file() else "there is no current archive"


def execute(run: Run) -> None:
    if problem(run) is None:
        logger.info("up to date")
        return
    name, card = run.experiment.name, _model_card(run).encode()
    with (
        staged(archive_path(run)) as partial,
        tarfile.open(partial, "w:gz", compresslevel=1) as tar,
    ):
        # Not report.html: it holds audio of the corpus, which may not be the user's to share.
        for member in ("model", "results.json", "RESULTS.md"):
            tar.add(run.experiment / member, f"{name}/{member}", filter=_without_owner)
        entry = tarfile.TarInfo(f"{name}/README.md")
        entry.size, entry.mtime = len(card), (run.experiment / "RESULTS.md").stat().st_mtime
        tar.addfile(entry, io.BytesIO(card))
    write_json(run.experiment / STAMP, {"key": _key(run)})
    logger.info(archive_path(run))


def _without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def _model_card(run: Run) -> str:
    folder = ModelFolder.open(run.experiment / "model")
    model, tasks = folder.config.model, folder.vocabulary.tasks
    tokenizers = [
        f"`{name}` ({folder.config.tokenizers[name].type}, {space.streams} x {space.codebook_size})"
        for name, space in folder.vocabulary.spaces.items()
    ]
    lines = [
        f"# {run.experiment.name}",
        "",
        "A speech language model trained with speechlm.",
        "",
        f"- Trained on: {', '.join(use.name for use in run.workspace().train) or 'nothing more'}"
        + (f", from the recipe {run.recipe.name}" if run.recipe else ""),
        f"- Model: {model.pretrained or f'{model.layers} layers of width {model.hidden_size}'}; "
        f"at most {model.max_length} positions",
        f"- Tokenizers: {', '.join(tokenizers)}",
        f"- Weights: the average of step(s) {', '.join(map(str, folder.steps))}",
        "",
        "It knows only what its training data held, whose licence may also bind it.",
        "",
        "## Use",
        "",
        *(f"    {USAGE[task]}" for task in tasks if task in USAGE),
        f'    python: speechlm.SpeechLM.from_pretrained("model").generate("{tasks[0]}", ...)',
        "",
        "#" + (run.experiment / "RESULTS.md").read_text(encoding="utf-8"),
    ]
    return "\n".join(lines)
