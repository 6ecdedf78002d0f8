"""Reading a config: defaults, then `base:` files, then the file, then KEY=VALUE overrides."""

import copy
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from speechlm.config.best_metric import check_best_metric, decoded_sets, validation_defaults
from speechlm.config.defaults import implied_defaults, kept_defaults, with_listening_defaults
from speechlm.config.merging import merge, read_with_bases, with_override
from speechlm.config.schema import (
    BadSetting,
    KeyPath,
    UnknownName,
    changed_keys,
    dotted,
    from_plain,
    leaves,
    section,
    to_plain,
)
from speechlm.config.score import check_scoring
from speechlm.config.sections import Config
from speechlm.config.shared import with_shared_settings
from speechlm.config.train import LIMITS, limits_of
from speechlm.config.yaml_files import parse_yaml_value, read_yaml
from speechlm.errors import UserError, suggest
from speechlm.registry import load_plugin
from speechlm.storage import found_in, write_text

BUILT_IN_TASKS = Path(__file__).with_name("tasks.yaml")
_LENGTH_KEYS = {f"train.{name}" for name in (*LIMITS, "extensions")}

# Gives the config of an experiment that has begun, which cannot be read before the plug-ins are.
Begun = Callable[[], Config | None]


def load_config(
    path: Path, overrides: Sequence[str] = (), *, begun: Begun = lambda: None
) -> Config:
    """Errors name the file and line, or the override, that gave the value."""
    places: dict[KeyPath, str] = {}
    return build_config(read_with_bases(path, places), places, overrides, path, begun=begun)


def read_stored_config(path: Path) -> Config:
    """What `save_config` wrote, in this release or an earlier one."""
    plain = read_yaml(path)[0]
    try:
        remedy = "Name it under `plugins:` in the config, or use another --tag."
        config = stored_config(_with_paths_located(plain, path), path, remedy)
    except BadSetting as error:
        raise UserError(f"{path} is damaged: {error} Restore it, or use another --tag.") from None
    if config.written is None:
        return replace(config, written=tuple(map(dotted, changed_keys(config))))
    return config


def stored_config(plain: Any, source: Path, remedy: str) -> Config:
    """It names its plug-ins, but never loads them: that is the user's to do, as `remedy` says."""
    try:
        return from_plain(Config, plain, stored=True)
    except UnknownName as error:
        if not (plugins := plain.get("plugins")):
            raise
        raise UserError(
            f"{source} needs the plug-in {' and '.join(map(str, plugins))}, which is not loaded "
            f"(for {dotted(error.path)}). {remedy}"
        ) from None


def build_config(
    plain: dict[str, Any],
    places: dict[KeyPath, str],
    overrides: Sequence[str],
    source: Path,
    *,
    begun: Begun = lambda: None,
) -> Config:
    """A config from what `source` held. `places` tells where each key was written.

    If the user's own settings are still those of the experiment `begun`, so are the defaults.
    """
    built_in = {"tasks": read_yaml(BUILT_IN_TASKS)[0], "data": {"mix": ["asr"]}}

    def over(defaults: dict[str, Any]) -> dict[str, Any]:
        whole = merge(merge(built_in, defaults), plain)
        for override in overrides:
            whole = with_override(whole, override, places)
        return _with_paths_located(whole, source)

    def resolved(defaults: dict[str, Any]) -> Config:
        config = with_listening_defaults(_keep_used_tasks(from_plain(Config, over(defaults))))
        config = with_shared_settings(config, written)
        if old is not None and config.train.precision == "auto":  # It keeps what it began with.
            config = replace(config, train=replace(config.train, precision=old.train.precision))
        overridden = _keys_of({}, overrides)
        if "data.test_sets" in overridden or _names_unused_test_sets(config, written):
            more = (*config.data.more_test_sets, *config.data.test_sets)
            data = replace(config.data, more_test_sets=tuple(dict.fromkeys(more)))
            config = replace(config, data=data)
        _check_sets_are_used(config, overridden)
        if name := min(config.train.stream_weights.keys() - config.tokenizers.keys(), default=""):
            problem = f"is no tokenizer. {suggest(name, config.tokenizers)}"
            raise BadSetting(("train", "stream_weights", name), problem)
        check_scoring(config.score, config.tasks)
        # A saved config holds every key, and says which of them its maker wrote.
        recorded = written if config.written is None else {*config.written, *overridden}
        return replace(config, written=tuple(sorted(recorded)))

    def fresh() -> Config:
        config = resolved(defaults := implied_defaults(over({})))
        if decoded_sets(config):
            return resolved(merge(defaults, validation_defaults(config)))
        return config

    written = _keys_of(plain, overrides)
    try:
        _load_plugins(over({}))
        if (old := begun()) is not None:
            with suppress(BadSetting):
                kept = resolved(kept_defaults(old, over({})))
                withdrawn = set(old.written or ()) - written - _LENGTH_KEYS
                if _is_same_but_for_length(kept, old) and _still_hold(withdrawn, old, fresh):
                    check_best_metric(kept)
                    return kept
        check_best_metric(config := fresh())
        return config
    except BadSetting as error:
        nearest_first = (error.path[:depth] for depth in range(len(error.path), 0, -1))
        place = next((places[key] for key in nearest_first if key in places), str(source))
        raise UserError(f"{place}: {error}") from None


def _load_plugins(whole: dict[str, Any]) -> None:
    for position, name in enumerate(whole.get("plugins") or ()):
        try:
            load_plugin(str(name))
        except UserError as error:
            raise BadSetting(("plugins", position), f"cannot be loaded: {error}") from None


def _keys_of(plain: dict[str, Any], overrides: Sequence[str]) -> set[str]:
    """The dotted keys that a file and its overrides give. A list counts as one value."""

    def keys(value: Any, path: KeyPath) -> Iterator[str]:
        if isinstance(value, dict) and value:
            for key, item in value.items():
                yield from keys(item, (*path, key))
        elif len(path) > 1 or (path and value not in (None, {})):  # Not an empty section.
            yield re.sub(r"\.\d+(\..*)?$", "", dotted(path))

    found = set(keys(plain, ()))
    for key, _, text in (override.partition("=") for override in overrides):
        found.update(keys(parse_yaml_value(text), tuple(key.strip().split("."))))
    return found


def _is_same_but_for_length(config: Config, begun: Config) -> bool:
    train = replace(config.train, extensions=begun.train.extensions, **limits_of(begun.train))
    return replace(config, train=train).identity() == begun.identity()


def _still_hold(withdrawn: set[str], begun: Config, fresh: Callable[[], Config]) -> bool:
    """Whether the keys that the user no longer writes have the same values by default."""

    def values(config: Config) -> dict[KeyPath, Any]:
        return {
            path: value
            for path, value in leaves(config.identity())
            if any(f"{dotted(path)}.".startswith(f"{key}.") for key in withdrawn)
        }

    return not values(begun) or values(begun) == values(fresh())


def _names_unused_test_sets(config: Config, written: set[str]) -> bool:
    by_user = written if config.written is None else config.written
    return "data.test_sets" in by_user and all(e.test_sets is not None for e in config.data.mix)


def _check_sets_are_used(config: Config, overridden: set[str]) -> None:
    for key in ("train_set", "valid_set"):
        if f"data.{key}" in overridden and all(getattr(e, key) for e in config.data.mix):
            raise BadSetting(
                ("data", key),
                f"would change nothing, since each entry of data.mix names its own. "
                f"Set data.mix.0.{key} instead.",
            )


def _with_paths_located(whole: Any, source: Path) -> Any:
    """Hub names stay as they are; paths become such that stages that work elsewhere find them."""
    whole = copy.deepcopy(whole)
    workdir = section(whole, "data").get("workdir")
    folder = source.absolute().parent
    recipe = folder.parent if folder.name == "conf" else folder
    tokenizers = section(whole, "tokenizers")
    named = [(section(tokenizers, name), "model") for name in tokenizers]
    valid_score = section(section(whole, "train"), "valid_score")
    named += [(valid_score, "judge"), (valid_score, "speaker_model")]
    tasks = section(whole, "tasks")
    named += [(section(section(tasks, name), "streaming"), "timing_model") for name in tasks]

    def located(name: str) -> str:
        found = found_in(name, folder, recipe, Path(str(workdir or ".")))
        return os.path.abspath(found) if found else name

    for keys, key in [(section(whole, "model"), "pretrained"), *named]:
        if isinstance(name := keys.get(key), str) and name:
            keys[key] = located(name)
    if isinstance(whole, dict) and (plugins := whole.get("plugins")):
        plugins = plugins if isinstance(plugins, list) else [plugins]
        whole["plugins"] = [located(p) if str(p).endswith(".py") else p for p in plugins]
    return whole


class _Dumper(yaml.SafeDumper):
    """Quotes text such as `1e3`, which `read_yaml` would take for a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.]*\d"), None)


def save_config(config: Config, path: Path) -> None:
    """Without consent to commands, which never travels."""
    config = replace(config, data=replace(config.data, allow_commands=False))
    write_text(
        path, yaml.dump(to_plain(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    )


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
