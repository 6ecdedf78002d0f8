"""Reading a config: defaults, then `base:` files, then the file, then KEY=VALUE overrides."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from speechlm.config.defaults import implied_defaults
from speechlm.config.schema import BadSetting, KeyPath, from_plain, to_plain
from speechlm.config.sections import Config
from speechlm.config.tokenizers import PRETRAINED_TYPES
from speechlm.errors import UserError, suggest
from speechlm.storage import write_text
from speechlm.yaml_files import parse_yaml_value, read_yaml

BUILT_IN_TASKS = Path(__file__).with_name("tasks.yaml")


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Errors name the file and line, or the override, that gave the value."""
    places: dict[KeyPath, str] = {}
    return build_config(read_with_bases(path, places), places, overrides, source=path)


def build_config(
    plain: dict[str, Any], places: dict[KeyPath, str], overrides: Sequence[str], source: Path
) -> Config:
    """A config from what `source` held. `places` tells where each key was written."""
    tasks = read_yaml(BUILT_IN_TASKS)[0]

    def complete(defaults: dict[str, Any]) -> dict[str, Any]:
        whole = merge({"tasks": tasks, "data": {"mix": ["asr"]}}, defaults)
        whole = merge(whole, plain)
        for override in overrides:
            whole = _apply(whole, override, places)
        return whole

    try:
        whole = complete(implied_defaults(complete({})))
        model = whole.get("model")
        if isinstance(model, dict) and isinstance(model.get("pretrained"), str):
            whole["model"] = model | {"pretrained": _located(model["pretrained"])}
        _locate_tokenizers(whole)
        return _keep_used_tasks(from_plain(Config, whole))
    except BadSetting as error:
        nearest_first = (error.path[:depth] for depth in range(len(error.path), 0, -1))
        place = next((places[key] for key in nearest_first if key in places), str(source))
        raise UserError(f"{place}: {error}") from None


def _locate_tokenizers(whole: dict[str, Any]) -> None:
    tokenizers = whole["tokenizers"]
    for keys in tokenizers.values() if isinstance(tokenizers, dict) else ():
        if isinstance(keys, dict) and keys.get("type") in PRETRAINED_TYPES and "model" in keys:
            keys["model"] = _located(str(keys["model"]))


def _located(model: str) -> str:
    """A hub name as it is; a folder such that stages that work elsewhere find it."""
    folder = os.path.expanduser(model)
    return os.path.abspath(folder) if os.path.isdir(folder) else model


class _Dumper(yaml.SafeDumper):
    """Quotes text such as `1e3`, which `read_yaml` would take for a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.]*\d"), None)


def save_config(config: Config, path: Path) -> None:
    write_text(
        path, yaml.dump(to_plain(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    )


def read_with_bases(
    path: Path, places: dict[KeyPath, str], children: tuple[Path, ...] = ()
) -> dict[str, Any]:
    if not path.is_file():
        others = [other.name for other in path.parent.glob("*.yaml")]
        raise UserError(f"{path}: no such config. {suggest(path.name, others)}")
    if path.resolve() in children:
        raise UserError(f"{path} is its own `base`, directly or not. Remove one of those lines.")
    plain, lines = read_yaml(path)
    if not isinstance(plain, dict):
        raise UserError(f"{path}:1: it holds no `key: value` lines, such as `seed: 0`.")
    inherited = {}
    if (base := plain.pop("base", None)) is not None:
        inherited = read_with_bases(path.parent / str(base), places, (*children, path.resolve()))
    places.update({key: f"{path}:{line}" for key, line in lines.items()})
    return merge(inherited, plain)


def merge(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and new is None:
        return old  # A section whose lines are all commented out.
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    if "type" in old and new.get("type", old["type"]) != old["type"]:
        return new  # Another kind of tokenizer inherits no settings.
    return old | {key: merge(old.get(key), value) for key, value in new.items()}


def _apply(plain: dict[str, Any], override: str, places: dict[KeyPath, str]) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise UserError(f"{override!r} is not KEY=VALUE, such as train.max_steps=100.")
    path = tuple(int(part) if part.isdecimal() else part for part in key.strip().split("."))
    for stale in [known for known in places if known[: len(path)] == path]:
        del places[stale]
    for depth in range(1, len(path) + 1):
        places.setdefault(path[:depth], override)

    def assign(node: Any, rest: KeyPath) -> Any:
        if not rest:
            return merge(node, parse_yaml_value(text))
        head = rest[0]
        if isinstance(node, list):
            if not isinstance(head, int) or head >= len(node):
                raise UserError(f"{override}: that list has items 0 to {len(node) - 1}.")
            item = node[head]
            if isinstance(item, str) and rest[1:]:
                item = {"task" if path[0] == "data" else "file": item}
            return [*node[:head], assign(item, rest[1:]), *node[head + 1 :]]
        node = node if isinstance(node, dict) else {}
        changed = {head: assign(node.get(head), rest[1:])}
        return merge(node, changed) if rest == ("type",) else node | changed

    return assign(plain, path)


def _keep_used_tasks(config: Config) -> Config:
    for position, entry in enumerate(config.data.mix):
        if entry.task not in config.tasks:
            raise BadSetting(
                ("data", "mix", position),
                f"names the unknown task {entry.task!r}. {suggest(entry.task, config.tasks)}",
            )
    used = sorted({entry.task for entry in config.data.mix})
    searches = {name: search for name, search in config.decode.tasks.items() if name in used}
    tasks = {name: config.tasks[name] for name in used}
    return replace(config, tasks=tasks, decode=replace(config.decode, tasks=searches))
