"""Scored folders, as `compare` reads them: experiments, their decodings, and evaluations."""

import json
import logging
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from speechlm.config import Config, from_plain, to_plain
from speechlm.config.schema import dotted, leaves
from speechlm.config.yaml_files import read_yaml
from speechlm.errors import UserError
from speechlm.registry import METRICS
from speechlm.scoring.privacy import Redactor
from speechlm.scoring.score import Score
from speechlm.storage import digest, read_json, staged

logger = logging.getLogger(__name__)

_FILE = "statistics.npz"
_FORMAT_VERSION = 1
_DECODING = "decode_"
# These change no score, or repeat other settings.
_IDLE = "decode.batch_size", "train.valid_decode", "train.valid_score"


@dataclass(eq=False)
class Entry:
    folder: Path
    scores: dict[tuple[str, str], Score]
    """By "task/set" and metric."""
    plugins: dict[str, str]
    """The file of each metric that is not speechlm's own."""
    results: dict[str, Any]
    settings: dict[str, Any]
    """By dotted key."""
    name: str = ""
    """As little of its path as tells it from the others."""

    @property
    def experiment(self) -> Path:
        return _experiment_of(self.folder)


def _is_decoding(folder: Path) -> bool:
    folder = Path(os.path.abspath(folder))
    return folder.name.startswith(_DECODING) and (folder.parent / "config.yaml").is_file()


def _experiment_of(folder: Path) -> Path:
    return Path(os.path.abspath(folder / ".." if _is_decoding(folder) else folder))


def save_statistics(folder: Path, scores: Mapping[str, Mapping[str, Score]], config: str) -> None:
    """Keep what `compare` needs, so that it works without the data and on a moved folder."""
    flat = [(name, *item) for name, by_metric in scores.items() for item in by_metric.items()]
    plugins = {metric: METRICS[metric].plugin for _, metric, _ in flat}
    header = {
        "format_version": _FORMAT_VERSION,
        "scores": [[name, metric, dict(score.basis)] for name, metric, score in flat],
        "plugins": {metric: plugin.name for metric, plugin in plugins.items() if plugin},
        "config": yaml.safe_load(config),
    }
    with staged(folder / _FILE) as partial, partial.open("wb") as file:
        np.savez_compressed(file, *(score.rows for *_, score in flat), header=json.dumps(header))


def find_entries(paths: Sequence[Path]) -> list[Entry]:
    """With the decodings of each experiment, unless one of them is named. A glob catches more
    than scored folders, so the rest is passed over aloud.
    """
    for path in paths:
        if not os.path.lexists(path):
            raise UserError(f"{path} does not exist. Name a folder exp/<tag>.")
    picked_from = {_experiment_of(path) for path in paths if _is_decoding(path)}
    folders = []
    for path in paths:
        is_whole = path.is_dir() and _experiment_of(path) not in picked_from
        decodings = sorted(filter(Path.is_dir, path.glob(f"{_DECODING}*"))) if is_whole else []
        folders += [path, *decodings]
    is_pair = len(paths) == 2 and all(map(Path.is_dir, paths))
    if not is_pair:  # A link such as exp/latest would count twice.
        unique = {
            os.path.realpath(path): path for path in sorted(folders, key=Path.is_symlink)[::-1]
        }
        folders = [path for path in dict.fromkeys(folders) if path in unique.values()]
    entries, problems = [], []
    for folder in folders:
        try:
            entries.append(_read(folder))
        except (UserError, OSError) as error:
            problems.append(str(error))
    if len(entries) < (2 if is_pair else 1):
        raise UserError("\n".join(problems))
    for problem in problems:
        logger.warning(f"left out: {problem}")
    for entry in entries:
        entry.name = _short_name(entry, entries)
    return entries


def _short_name(entry: Entry, entries: Sequence[Entry]) -> str:
    own = entry.experiment.parts
    others = {one.experiment.parts for one in entries} - {own}
    depth = next(n for n in range(1, len(own) + 1) if all(own[-n:] != one[-n:] for one in others))
    below = Path(os.path.abspath(entry.folder)).relative_to(entry.experiment)
    return str(Path(*own[-depth:], below))


def _read(folder: Path) -> Entry:
    path = folder / _FILE
    if not folder.is_dir():
        raise UserError(f"{folder} is no folder, and so no experiment.")
    if not path.is_file():
        raise UserError(
            f"{folder} is not a scored experiment: it has no {_FILE}, which stage 8 and "
            "`speechlm evaluate` write."
        )
    try:
        with np.load(path) as archive:
            header = json.loads(archive["header"].item())
            if header["format_version"] > _FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer release. Upgrade speechlm.")
            scores = {
                (name, metric): Score(archive[f"arr_{index}"], None, basis=basis)
                for index, (name, metric, basis) in enumerate(header["scores"])
            }
    except (ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is damaged. Run the score stage again.") from error
    results = read_json(path) if (path := folder / "results.json").is_file() else {}
    settings = _settings(folder, header.get("config"), results)
    return Entry(folder, scores, header.get("plugins", {}), results, settings)


def _settings(folder: Path, scored_with: Any, results: Mapping[str, Any]) -> dict[str, Any]:
    plain, record = scored_with or {}, _experiment_of(folder) / "config.yaml"
    if not plain and record.is_file():  # An earlier release scored it.
        plain = read_yaml(record)[0]
    with suppress(UserError):  # Its plug-in may not be loaded.
        config = from_plain(Config, plain, stored=True)
        whole = config.identity() | {"decode": to_plain(config.decode)}
        whole["score"] = to_plain(config.score)
        plain = {section: value for section, value in whole.items() if section in plain}
    redact = Redactor({})
    settings: dict[str, Any] = {}
    for result in results.values():
        settings |= {key: result[key] for key in ("model", "language") if key in result}
        if "training_data" in result:
            settings["training data"] = digest(sorted(result["training_data"].values()))[:8]
    for key, value in _flattened(plain, ()):
        if not key.startswith(_IDLE):
            settings[key] = redact.name(value) if isinstance(value, str) else value
    for result in () if scored_with else results.values():
        settings |= result.get("settings", {})
    return settings


def _flattened(plain: Any, path: tuple) -> Iterator[tuple[str, Any]]:
    """Also through lists of sections, such as data.mix."""
    for key, value in leaves(plain, path):
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield from _flattened(dict(enumerate(value)), key)
        else:
            yield dotted(key), value


def differing_settings(entries: Sequence[Entry]) -> list[str]:
    """An entry that lacks a whole section, as a published model lacks `train`, has no say in it."""

    def section(key: str) -> str:
        return "".join(key.partition(".")[:2])

    sections = {
        entry: set(map(section, entry.settings)) | {"model", "language"} for entry in entries
    }
    keys = dict.fromkeys(key for entry in entries for key in entry.settings)
    return [
        key
        for key in keys
        if len({repr(e.settings.get(key)) for e in entries if section(key) in sections[e]}) > 1
    ]
