"""Stage 6: average the best checkpoints into model/."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from speechlm.config.model import family_of
from speechlm.data.dataset import TrainingData, clip_seconds
from speechlm.data.examples import largest_ratios
from speechlm.errors import UserError
from speechlm.models.folder import HEADER, WEIGHTS, ModelFolder
from speechlm.stages.common.record import read_record
from speechlm.stages.common.run import Run
from speechlm.stages.common.stamps import REVISIONS, read_stamp
from speechlm.storage import damage, digest, file_digest, remove, seal, staged_dir, write_json
from speechlm.train.checkpoints import Checkpoints

if TYPE_CHECKING:
    from torch import Tensor

    from speechlm.train.tensor_file import TensorFile

logger = logging.getLogger(__name__)

STAMP = ".exported.json"


def _inputs(run: Run) -> dict[str, list[int]]:
    """The size and time of the best checkpoints; a user may have deleted them to save space."""
    inputs = {}
    for step in read_record(run.experiment)["best_steps"]:
        if (path := run.experiment / "checkpoints" / f"step_{step}" / WEIGHTS).is_file():
            inputs[str(step)] = [path.stat().st_size, path.stat().st_mtime_ns]
    return inputs


def _is_of_these_checkpoints(run: Run, stamp: dict[str, Any]) -> bool:
    return all(stamp["inputs"].get(step) == status for step, status in _inputs(run).items())


def is_outdated(run: Run) -> bool:
    stamp = read_stamp(run.experiment, STAMP)
    return (run.experiment / "model").exists() and stamp.get("revision") != REVISIONS["export"]


def problem(run: Run) -> str | None:
    stamp, model = read_stamp(run.experiment, STAMP), run.experiment / "model"
    if not (stamp and model.is_dir()):
        return f"{model} is missing"
    record = digest(read_record(run.experiment))
    if stamp["record"] != record or not _is_of_these_checkpoints(run, stamp):
        return f"the checkpoints have changed since {model} was exported"
    if is_outdated(run):
        return f"{model} was exported by an earlier release"
    return damage(model, stamp["files"])


def model_digest(run: Run) -> str:
    """Of the exported weights."""
    return read_stamp(run.experiment, STAMP)["digest"]


def exported_files(run: Run) -> list[str]:
    """Within model/. Anything else there is the user's."""
    return sorted(read_stamp(run.experiment, STAMP)["files"])


@contextmanager
def assembled(
    run: Run, data: TrainingData, steps: list[int], weights: "dict[str, Tensor] | None" = None
) -> "Iterator[tuple[ModelFolder, TensorFile]]":
    """The description of the mean of the checkpoints `steps`, and that in a temporary file.

    `weights` that are not yet saved take the place of the checkpoints.
    """
    from speechlm.train.on_disk import scratch_folder
    from speechlm.train.start import averaged_model

    sets = [dataset.examples for dataset in data.train or data.valid]
    ratios = {
        task: largest_ratios(one.length_ratios for one in sets if one.task.name == task)
        for task in data.vocabulary.tasks
    }
    if not data.train:  # No data tells how long an output may be.
        unbounded = dict.fromkeys(data.vocabulary.predicted, float(run.config.model.max_length))
        ratios = {task: own or unbounded for task, own in ratios.items()}
    config = run.located_config()
    if (start := config.train.init_from) and Path(start).exists():
        source = ModelFolder.open(Path(start)).length_ratios  # It can still say all that it could.
        ratios = {task: largest_ratios([own, source.get(task, {})]) for task, own in ratios.items()}
    digests, model = run.workspace().tokenizer_digests(), run.experiment / "model"
    checkpoints = Checkpoints(run.experiment / "checkpoints")
    with scratch_folder(run.experiment / ".export.scratch") as scratch:
        mean, architectures = averaged_model(
            config, data, digests, checkpoints, steps, scratch, weights
        )
        folder = ModelFolder(model, run.config, data.vocabulary, ratios, digests, steps)
        clips = clip_seconds(data) if steps != [0] else {}
        yield replace(folder, architectures=architectures, clip_seconds=clips), mean


def is_up_to_date(run: Run) -> bool:
    """The export's default decoding settings must also follow the config's."""
    if problem(run) is not None:
        return False
    exported = ModelFolder.open(run.experiment / "model").config
    return (exported.decode, exported.tasks) == (run.config.decode, run.config.tasks)


def execute(run: Run) -> None:
    from speechlm.stages.common.datasets import training_data

    model = run.experiment / "model"
    steps = sorted(read_record(run.experiment)["best_steps"])
    if (folder := _with_sound_weights(run, steps)) is not None:
        if is_outdated(run) and steps != [0]:
            folder = replace(folder, clip_seconds=clip_seconds(training_data(run.workspace())))
        _write(run, replace(folder, config=run.config), None)
        logger.info(f"kept the weights in {model}, and wrote the rest again")
        return

    with assembled(run, training_data(run.workspace()), steps) as (folder, mean):
        _write(run, folder, mean.path)
    if steps == [0]:
        logger.info(f"exported the starting model (step 0) to {model}")
    else:
        logger.info(f"averaged step(s) {', '.join(map(str, steps))} into {model}")


def _with_sound_weights(run: Run, steps: list[int]) -> ModelFolder | None:
    """The export, if it can be mended without the checkpoints."""
    stamp, model = read_stamp(run.experiment, STAMP), run.experiment / "model"
    if not (stamp and _is_of_these_checkpoints(run, stamp) and (folder := _open(model))):
        return None
    if "files" in stamp:
        is_sound = not damage(model, {name: stamp["files"][name] for name in (HEADER, WEIGHTS)})
    else:
        is_sound = file_digest(model / WEIGHTS) == stamp["digest"]
    is_same = (
        folder.steps == steps and folder.tokenizer_digests == run.workspace().tokenizer_digests()
    )
    return folder if is_sound and is_same else None


def _open(model: Path) -> ModelFolder | None:
    try:
        return ModelFolder.open(model)
    except UserError:
        return None


def _write(run: Run, folder: ModelFolder, weights: Path | None) -> None:
    """File by file, since the user may keep others there. With no `weights`, the old ones stay."""
    model, workspace = folder.directory, run.workspace()
    fresh = run.experiment / ".model.new"
    try:
        with staged_dir(fresh, durable=True) as partial:
            folder = replace(folder, directory=partial)
            folder.copy_tokenizers(
                {n: workspace.tokenizer_dir(n) for n in folder.tokenizer_digests}
            )
            if weights is not None:
                weights.rename(partial / WEIGHTS)
            folder.write_header()
            family_of(run.config.model).finish_export(folder)
        new = seal(fresh)
        files = new if weights is not None else new | seal(model, [WEIGHTS])
        _make_room(run, new)
        if weights is None:
            shutil.copymode(fresh / HEADER, model / WEIGHTS)  # Earlier releases ignored the umask.
        else:
            remove(model / HEADER)  # It comes last, so half of a model never opens.
        stamp = {"record": digest(read_record(run.experiment)), "inputs": _inputs(run)}
        own = {"revision": REVISIONS["export"], "digest": files[WEIGHTS][2], "files": files}
        write_json(run.experiment / STAMP, stamp | own)
        for name in sorted(new, key=HEADER.__eq__):
            (model / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(fresh / name, model / name)
    finally:
        remove(fresh)


def _make_room(run: Run, new: dict[str, list[Any]]) -> None:
    """A file that is to be replaced, and is not as it was exported, may be the user's work."""
    stamp, model = read_stamp(run.experiment, STAMP), run.experiment / "model"
    taken = [name for name in new if (model / name).exists() and damage(model, {name: new[name]})]
    if taken and not stamp and not _open(model):
        raise UserError(
            f"{model / taken[0]} is in the way, and speechlm did not write it. "
            "Move it, or train into another folder."
        )
    if "files" in stamp:
        old = stamp["files"]
        changed = [name for name in taken if name not in old or damage(model, {name: old[name]})]
    else:  # An earlier release knew only its weights.
        changed = [
            n for n in taken if n == WEIGHTS and file_digest(model / n) != stamp.get("digest")
        ]
        for path in model.glob("tokenizers/*/stamp.json"):
            remove(path)
    if changed:
        aside = Path(tempfile.mkdtemp(prefix="model.replaced.", dir=run.experiment))
        for name in changed:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(model / name, aside / name)
        logger.info(f"moved what had changed since the export to {aside}: {', '.join(changed)}")
