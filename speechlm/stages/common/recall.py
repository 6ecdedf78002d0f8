"""A run that only uses a trained experiment is not told its settings again."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from speechlm.config import to_plain
from speechlm.config.schema import flattened
from speechlm.config.yaml_files import read_yaml
from speechlm.errors import UserError
from speechlm.stages.common import extension, provenance
from speechlm.stages.common.record import CONFIG
from speechlm.stages.common.run import Run
from speechlm.stages.common.stamps import read_stamp
from speechlm.storage import write_json

logger = logging.getLogger(__name__)

_TAG_SETTINGS = ".settings.json"

Build = Callable[[Path, Sequence[str]], Run]
"""The run, with a config file and overrides that come before those just typed."""


def _note_of(workdir: Path, experiment: Path) -> Path:
    """Not in the experiment, which may come from anyone: a config can load plug-ins."""
    return workdir / "dump" / ".commands" / f"{experiment.name}.json"


def _is_as_trained(run: Run) -> bool:
    workspace = run.workspace()
    return not (workspace.changes or extension.is_asked_for(workspace))


def remember(run: Run) -> None:
    """Notes the config file and the overrides of a run that includes training."""
    path = _note_of(run.workdir, run.experiment)
    is_recalled = run.config_path == run.experiment / CONFIG or (run.decode_tag and path.exists())
    if is_recalled or run.workspace().changes:
        return
    of_tag = ("decode.", "score.") if run.decode_tag else ()
    overrides = [one for one in provenance.lasting_overrides(run) if not one.startswith(of_tag)]
    note = {
        "config": str(run.config_path),
        "overrides": overrides,
        "plugins": [*run.config.plugins],
    }
    if note != read_stamp(path.parent, path.name):
        write_json(path, note)


def recalled(build: Build, workdir: Path, experiment: Path, given: Path | None, usual: Path) -> Run:
    """From the command that trained it. If that now means another experiment, from its record.

    Args:
        given: The file of --config, if any. `usual` is that option's default.
    """
    path = _note_of(workdir, experiment)
    note = read_stamp(path.parent, path.name)
    config, overrides = Path(note.get("config", usual)), note.get("overrides", [])
    if given:
        run = build(given, [])
        is_same_file = given.resolve() == config.resolve()
        return build(given, overrides) if is_same_file and not _is_as_trained(run) else run
    try:
        if _is_as_trained(run := build(config, overrides)):
            return run
        cause = f"{config} now gives other settings"
    except UserError as error:
        cause = str(error).rstrip(".")
    record, trusted = experiment / CONFIG, note.get("plugins", [])
    plain = read_yaml(record)[0]
    is_trusted = isinstance(plain, dict) and (plain.get("plugins") or []) == trusted
    plugins = [] if is_trusted else [f"plugins={json.dumps(trusted)}"]
    run = build(record, [*plugins, "data.allow_commands=false"])
    if _is_as_trained(run):
        logger.info(f"The settings are those in {record}" + f", since {cause}" * bool(note) + ".")
    return run


def check_tag_is_ours(run: Run) -> None:
    """The tag's settings are written first, so without them nothing there is speechlm's."""
    found = [path for path in run.results.glob("[!.]*") if path.name != "log"]
    if run.results.is_file() or (found and not (run.results / _TAG_SETTINGS).is_file()):
        raise UserError(
            f"{run.results} was not written by speechlm, and is left as it is. "
            "Move it away, or choose another --decode_tag."
        )


def remember_tag(run: Run) -> None:
    write_json(run.results / _TAG_SETTINGS, _tag_settings(run))


def _tag_settings(run: Run) -> dict[str, Any]:
    return flattened({"decode": to_plain(run.config.decode), "score": to_plain(run.config.score)})


def tag_overrides(run: Run) -> list[str]:
    """What gives the run the `decode` and `score` that its decode tag was last used with."""
    now, then = _tag_settings(run), read_stamp(run.results, _TAG_SETTINGS)
    return [f"{key}={json.dumps(value)}" for key, value in then.items() if now.get(key) != value]
