"""ESPnet's data specifiers, `task:name[:json][:factor]`, and its dataset registry."""

import logging
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from speechlm.config.yaml_files import read_yaml
from speechlm.errors import UserError, suggest

logger = logging.getLogger(__name__)

REGISTRY_VARIABLE = "ESPNET_DATASET_REGISTRY"

TASKS = {
    "audio_to_text": "asr",
    "text_to_audio": "tts",
    "text_only": "textlm",
    "dialogue": "dialogue",
}
# No ESPnet task reads a speaker.
TASK_CHANGES = {"tts": {"conditions": ["text"]}}


class Specifier(NamedTuple):
    task: str
    """speechlm's name for it."""
    name: str
    json: Path
    factor: float


def parse_specifiers(unregistered: Sequence[str], registered: Sequence[str]) -> list[Specifier]:
    registry = _read_registry() if registered else {}
    return [
        _parse(text, known)
        for values, known in ((unregistered, None), (registered, registry))
        for value in values
        # One flag may hold several, and a path may hold spaces.
        for text in re.split(r"\s+(?=\w+:)", value.strip())
        if text
    ]


def _parse(text: str, registry: dict[str, Path] | None) -> Specifier:
    fields = text.split(":")
    required = 3 if registry is None else 2
    if len(fields) not in (required, required + 1) or not all(fields):
        form = "task:name:data_json[:factor]" if registry is None else "task:name[:factor]"
        raise UserError(f"the specifier {text!r} is not {form}. No field can hold a colon.")
    task, name = fields[:2]
    if task not in TASKS and task not in TASKS.values():
        raise UserError(f"the specifier {text!r} names an unknown task. {suggest(task, TASKS)}")
    try:
        factor = float(fields[required]) if len(fields) > required else 1.0
    except ValueError:
        factor = math.nan
    if not 0 < factor < math.inf:
        raise UserError(f"the factor of the specifier {text!r} must be a number above 0.")
    if registry is not None and name not in registry:
        absent = "".join(f" {file} does not exist." for file in _files() if not file.is_file())
        raise UserError(
            f"{name!r} is in none of the files that {REGISTRY_VARIABLE} lists.{absent} "
            f"{suggest(name, registry)}"
        )
    path = Path(fields[2]) if registry is None else registry[name]
    if not path.is_file():
        raise UserError(f"the specifier {text!r} leads to {path}, which is no file.")
    if registry is not None:
        logger.info(f"{name} is registered as {path}")
    return Specifier(TASKS.get(task, task), name, path.resolve(), factor)


def _files() -> list[Path]:
    return [Path(name) for name in os.environ.get(REGISTRY_VARIABLE, "").split(":") if name]


def _read_registry() -> dict[str, Path]:
    """As in ESPnet, the list may name other sites' files, and a later entry replaces an earlier."""
    registry: dict[str, Path] = {}
    for file in filter(Path.is_file, _files()):
        entries = read_yaml(file)[0] or {}
        if not isinstance(entries, dict):
            raise UserError(f"{file}:1: a registry holds lines such as `toy: {{path: toy.json}}`.")
        for name, entry in entries.items():
            if isinstance(entry, dict) and entry.get("path"):
                registry[str(name)] = Path(str(entry["path"]))
    return registry


def dataset_files(specifiers: Sequence[Specifier]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for specifier in specifiers:
        if files.setdefault(specifier.name, specifier.json) != specifier.json:
            raise UserError(
                f"the name {specifier.name!r} stands for both {files[specifier.name]} and "
                f"{specifier.json}. Give each dataset its own name."
            )
    return files


def data_section(train: Sequence[Specifier], valid: Sequence[Specifier]) -> dict[str, Any]:
    """The `data` section. A validation set's mean is the same however often it is repeated."""
    if not train or not valid:
        missing = "valid" if train else "train"
        raise UserError(
            f"give a --{missing}-unregistered-specifier or a --{missing}-registered-specifier."
        )
    for one in valid:
        if one.factor % 1:
            raise UserError(
                f"the validation set {one.name!r} has the factor {one.factor}, but validation "
                "counts each example once. Remove the factor, or list fewer samples."
            )
    mix: list[dict[str, Any]] = [
        {"task": one.task, "train_set": one.name, "valid_set": None, "weight": one.factor}
        for one in train
    ]
    mix += [{"task": one.task, "valid_set": one.name, "weight": 0} for one in valid]
    return {"mix": mix, "valid_set": None, "test_sets": []}
