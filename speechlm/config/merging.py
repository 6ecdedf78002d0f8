"""Laying settings over each other: a file over its `base:`, and KEY=VALUE over both."""

from functools import reduce
from pathlib import Path
from typing import Any

from speechlm.config.schema import KeyPath, dotted, section
from speechlm.config.yaml_files import null_keys, parse_yaml_value, read_yaml
from speechlm.errors import UserError, suggest
from speechlm.text_files import read_text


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
    if (base := plain.pop("base", None)) is not None:
        inherited = read_with_bases(path.parent / str(base), places, (*children, path.resolve()))
        plain = reduce(_without_section, null_keys(read_text(path)), merge(inherited, plain))
    places.update({key: f"{path}:{line}" for key, line in lines.items()})
    return plain


def merge(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and new is None:
        return old  # A section whose lines are all commented out.
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    if "type" in old and new.get("type", old["type"]) != old["type"]:
        return new  # Another kind of tokenizer inherits no settings.
    return old | {key: merge(old.get(key), value) for key, value in new.items()}


def _without_section(settings: Any, path: KeyPath) -> Any:
    """`null` takes away a part of a section, such as `model.lora`, which `merge` has kept."""
    own: Any = section(settings, path[0]) if path[1:] else {}
    if not (own and isinstance(own.get(path[1]), dict)):
        return settings
    rest = {key: value for key, value in own.items() if key != path[1]}
    return settings | {path[0]: _without_section(own, path[1:]) if path[2:] else rest}


def with_override(
    plain: dict[str, Any], override: str, places: dict[KeyPath, str]
) -> dict[str, Any]:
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
                raise UserError(
                    f"{override}: {dotted(path[: -len(rest)])} is a list of {len(node)} item(s), "
                    "numbered from 0. Name one of them, or give the whole list."
                )
            item = node[head]
            if isinstance(item, str) and rest[1:]:
                item = {"task" if path[0] == "data" else "file": item}
            return [*node[:head], assign(item, rest[1:]), *node[head + 1 :]]
        node = node if isinstance(node, dict) else {}
        changed = {head: assign(node.get(head), rest[1:])}
        return merge(node, changed) if rest == ("type",) else node | changed

    assigned = assign(plain, path)
    return reduce(_without_section, (path + keys for keys in null_keys(text)), assigned)
