"""Stage 6: average the best checkpoints into model/."""

import logging
from dataclasses import replace

from speechlm.data.examples import largest_ratios
from speechlm.model.folder import HEADER, WEIGHTS, ModelFolder
from speechlm.stages import experiment
from speechlm.stages.run import Run
from speechlm.stages.workspace import read_stamp
from speechlm.storage import digest, file_digest, staged_dir, write_json

logger = logging.getLogger(__name__)

STAMP = ".exported.json"


def _inputs(run: Run) -> dict[str, list[int]]:
    """The size and time of the best checkpoints; a user may have deleted them to save space."""
    inputs = {}
    for step in experiment.read_record(run.experiment)["best_steps"]:
        if (path := run.experiment / "checkpoints" / f"step_{step}" / WEIGHTS).is_file():
            inputs[str(step)] = [path.stat().st_size, path.stat().st_mtime_ns]
    return inputs


def problem(run: Run) -> str | None:
    stamp, model = read_stamp(run.experiment, STAMP), run.experiment / "model"
    if not (stamp and (model / HEADER).is_file() and (model / WEIGHTS).is_file()):
        return f"{model} is missing"
    is_current = stamp["record"] == digest(experiment.read_record(run.experiment)) and all(
        stamp["inputs"].get(step) == status for step, status in _inputs(run).items()
    )
    return None if is_current else f"the checkpoints have changed since {model} was exported"


def model_digest(run: Run) -> str:
    """Of the weights as they are now, which are hashed again only if their file has changed."""
    stamp, path = read_stamp(run.experiment, STAMP), run.experiment / "model" / WEIGHTS
    return stamp["digest"] if stamp["time"] == path.stat().st_mtime_ns else file_digest(path)


def execute(run: Run) -> None:
    model = run.experiment / "model"
    if problem(run) is None:
        folder = ModelFolder.open(model)
        # Its default decoding settings follow the config's.
        changed = replace(folder.config, decode=run.config.decode, tasks=run.config.tasks)
        if changed != folder.config:
            replace(folder, config=changed).write_header()
        logger.info("up to date")
        return

    from safetensors.torch import save_file

    from speechlm.stages.datasets import training_data
    from speechlm.train.checkpoints import Checkpoints
    from speechlm.train.start import averaged_model

    workspace, record = run.workspace(), experiment.read_record(run.experiment)
    checkpoints = Checkpoints(run.experiment / "checkpoints")
    steps = sorted(record["best_steps"])
    data = training_data(workspace)
    sets = [dataset.examples for dataset in data.train or data.valid]
    ratios = {
        task: largest_ratios(one.length_ratios for one in sets if one.task.name == task)
        for task in data.vocabulary.tasks
    }
    if not data.train:  # No data tells how long an output may be.
        unbounded = dict.fromkeys(data.vocabulary.predicted, float(run.config.model.max_length))
        ratios = {task: own or unbounded for task, own in ratios.items()}
    digests = workspace.tokenizer_digests()
    tensors, architectures = averaged_model(run.located_config(), data, digests, checkpoints, steps)
    with staged_dir(model, durable=True) as partial:
        folder = ModelFolder(
            partial, run.config, data.vocabulary, ratios, digests, steps, architectures
        )
        folder.copy_tokenizers({name: workspace.tokenizer_dir(name) for name in digests})
        save_file(tensors, partial / WEIGHTS, {"format": "pt"})
        if run.config.model.family == "whisper":
            folder.write_whisper_files()
        folder.write_header()
    stamp = {"record": digest(record), "inputs": _inputs(run)}
    weights = {"digest": file_digest(model / WEIGHTS), "time": (model / WEIGHTS).stat().st_mtime_ns}
    write_json(run.experiment / STAMP, stamp | weights)
    logger.info(f"averaged step(s) {', '.join(map(str, steps))} into {model}")
