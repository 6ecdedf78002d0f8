"""Between plain YAML values and the config dataclasses, refusing what does not fit."""

import dataclasses
import math
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from speechlm.config.yaml_files import KeyPath
from speechlm.errors import UserError, suggest

Section = TypeVar("Section")


class BadSetting(UserError):
    """A wrong value, with the path of its key so that the loader can name the line."""

    def __init__(self, path: KeyPath, problem: str) -> None:
        super().__init__(f"{dotted(path)} {problem}".strip())
        self.path, self.problem = path, problem


class UnknownName(BadSetting):
    """A family, tokenizer or metric that is not registered. Its plug-in may not be loaded."""


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def setting(
    default: Any,
    *,
    low: float | None = None,
    high: float | None = None,
    free: bool = False,
    sparse: bool = False,
    was: Any = dataclasses.MISSING,
) -> Any:
    """A field with inclusive bounds. A `free` one is no part of an experiment's identity.

    `was` is the value that held in an earlier release, as its default or because it had no such
    key. A stored config that lacks the key is read with it.

    A `sparse` one is stored and hashed only when set, so what was made without it keeps its name.
    """
    metadata = {"low": low, "high": high, "free": free, "sparse": sparse}
    metadata |= {} if was is dataclasses.MISSING else {"was": was}
    return dataclasses.field(default=default, metadata=metadata)


def from_plain(
    kind: type[Section], value: Any, path: KeyPath = (), *, stored: bool = False
) -> Section:
    """Build the section `kind` from a mapping. A `stored` one may be of an earlier release."""
    if isinstance(value, str) and (shorthand := getattr(kind, "SHORTHAND", None)):
        value = {shorthand: value}
    value = _mapping(value, path)
    if "CHOSEN_BY" in vars(kind):
        kind = _registered_section(kind, value, path)
        if own_keys := getattr(kind, "own_keys", None):
            value = own_keys(value, path)
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    hints = get_type_hints(kind)
    for key in value:
        if key not in fields:
            raise BadSetting((*path, key), f"is not a setting. {suggest(str(key), fields)}")
    arguments = {}
    for name, field in fields.items():
        if name in value:
            arguments[name] = _convert(hints[name], value[name], (*path, name), stored)
            _check_bounds(field, arguments[name], (*path, name))
        elif stored and "was" in field.metadata:
            arguments[name] = field.metadata["was"]
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise BadSetting(path, f"lacks {name!r}. Add it.")
    try:
        return kind(**arguments)
    except BadSetting as error:
        raise BadSetting((*path, *error.path), error.problem) from None


def _registered_section(base: Any, value: dict, path: KeyPath) -> Any:
    """`base.CHOSEN_BY` is a key and a registry: the key's value names the section's real class."""
    key, registry = base.CHOSEN_BY
    name = value.get(key, getattr(base, key, None))
    if not isinstance(name, str) or name not in registry:
        raise UnknownName((*path, key), f"is {name!r}. {suggest(str(name), registry)}")
    return registry[name].Config


def to_plain(value: Any, keep: Callable[[dataclasses.Field], bool] = lambda _: True) -> Any:
    """Dicts, lists and scalars, for YAML or JSON."""
    if dataclasses.is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {
            field.name: to_plain(item, keep)
            for field, item in pairs
            if keep(field) and not (field.metadata.get("sparse") and item in (field.default, {}))
        }
    if isinstance(value, dict):
        return {key: to_plain(item, keep) for key, item in value.items()}
    if isinstance(value, tuple):
        return [to_plain(item, keep) for item in value]
    return value


def section(plain: Any, key: str | int) -> dict[str, Any]:
    """Of settings whose types have not been checked yet. Empty, unless it is a mapping."""
    found = plain.get(key) if isinstance(plain, dict) else None
    return found if isinstance(found, dict) else {}


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every value of a nested mapping that is no mapping itself, with its path."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def flattened(plain: dict[str, Any]) -> dict[str, Any]:
    return {dotted(key): value for key, value in leaves(plain)}


def changed_keys(config: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    """The keys whose values are not the defaults that they first had."""
    for field in dataclasses.fields(config):
        value, key = getattr(config, field.name), (*path, field.name)
        parts = value.items() if isinstance(value, dict) else ()
        if dataclasses.is_dataclass(value):
            yield from [key] if field.default is None else changed_keys(value, key)
        elif parts and all(dataclasses.is_dataclass(part) for _, part in parts):
            for name, part in parts:
                yield from changed_keys(part, (*key, name))
        elif field.name == "type" or value not in (field.metadata.get("was", field.default), {}):
            yield key


def _mapping(value: Any, path: KeyPath) -> dict:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise BadSetting(path, f"is {value!r:.60}; it must hold `key: value` lines.")
    return value


def _convert(hint: Any, value: Any, path: KeyPath, stored: bool) -> Any:
    if hint is Any:
        return value
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        # Beside the usual type, None or a word such as "auto".
        usual, special = sorted(arguments, key=lambda option: option is types.NoneType)
        if value in (get_args(special) or [None]):
            return value
        try:
            return _convert(usual, value, path, stored)
        except BadSetting as error:
            words = "".join(f", or {word}" for word in get_args(special))
            raise BadSetting(path, f"{error.problem[:-1]}{words}.") if words else error from None
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return from_plain(hint, value, path, stored=stored)
    if origin is tuple:
        if isinstance(value, dict) and any(type(key) is int for key in value):  # From KEY.0=VALUE.
            raise BadSetting(path, "is written as no list, so give all of it, as in [a, b].")
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(
            _convert(arguments[0], item, (*path, i), stored) for i, item in enumerate(items)
        )
    if origin is dict:
        pairs = _mapping(value, path).items()
        return {str(key): _convert(arguments[1], item, (*path, key), stored) for key, item in pairs}
    return _scalar(hint, value, path)


def _scalar(hint: Any, value: Any, path: KeyPath) -> Any:
    from typeguard import TypeCheckError, check_type

    if hint is int and isinstance(value, float) and value.is_integer():
        value = int(value)  # 1e5 steps
    elif hint is float and type(value) is int and abs(value) < 1e300:
        value = float(value)
    elif hint is str and type(value) is int:
        value = str(value)  # a set called 2024
    try:
        check_type(value, hint)
        fits = math.isfinite(value) if isinstance(value, float) else True
        if fits and isinstance(value, bool) == (hint is bool):
            return value
    except TypeCheckError:
        pass
    if get_origin(hint) is Literal:
        raise BadSetting(path, f"is {value!r:.60}. {suggest(str(value), get_args(hint))}")
    if hint is str and isinstance(value, bool | float):
        raise BadSetting(
            path,
            f"is {value}; it must be text. Put it in quotes, or YAML takes words such as yes and "
            "no for true and false, and 1.10 for a number.",
        )
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[hint]
    raise BadSetting(path, f"is {value!r:.60}; it must be {wanted}.")


def _check_bounds(field: dataclasses.Field, value: Any, path: KeyPath) -> None:
    low, high = field.metadata.get("low"), field.metadata.get("high")
    if isinstance(value, int | float) and low is not None and value < low:
        raise BadSetting(path, f"is {value}; set it to {low} or more.")
    if isinstance(value, int | float) and high is not None and value > high:
        raise BadSetting(path, f"is {value}; set it to {high} or less.")
