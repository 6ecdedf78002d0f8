"""Which search settings a task really uses, and the refusal of those that it would ignore."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from speechlm.config import Config, DecodeConfig, SearchConfig, from_plain, to_plain
from speechlm.config.model import family_of
from speechlm.errors import UserError
from speechlm.sequence.task import Task, resolve_task

_DEFAULTS = to_plain(SearchConfig())


def unused(config: Config, task: Task, modality: str) -> dict[str, str]:
    """The keys that mean nothing for the task's targets of that modality, each with why."""
    reasons = {}
    if task.aligned or modality == "label":
        reasons["max_frames"] = "the length of this output is fixed"
    return reasons | family_of(config.model).unused_search_settings(config, task, modality)


def with_options(
    config: Config, task: Task, modality: str, options: dict[str, Any]
) -> DecodeConfig:
    """With a caller's `options` over the search for the task's last target."""
    decode = config.decode
    if not options:
        return decode
    beams = from_plain(SearchConfig, {"beam_size": options.get("beam_size", 1)}).beam_size
    stored = to_plain(decode.search(task.name, modality, is_last=True))
    # What is asked for wins over a stored setting that it cannot go with.
    if options.get("temperature") == 0 or beams > 1:
        stored |= {"temperature": 0, "top_k": None, "top_p": 1}
    if options.get("temperature"):
        stored["beam_size"] = 1
    stored["nbest"] = max(1, min(stored["nbest"], (stored | options)["beam_size"]))
    search = from_plain(SearchConfig, stored | options)
    for key, reason in unused(config, task, modality).items():
        if key in options and getattr(search, key) != getattr(SearchConfig(), key):
            raise UserError(f"{key} would be ignored: {reason}. Leave it out.")
    # Through the whole config, which checks that the model supports them.
    return replace(config, decode=replace(decode, tasks={task.name: search})).decode


def used_settings(config: Config, task: Task) -> dict[str, Any]:
    """By config key. A value that is left out is at its default, or has no effect on the task."""
    used: dict[str, Any] = {}
    if config.decode.precision != "auto":
        used["decode.precision"] = config.decode.precision
    for section, search, idle in _searches(config, task):
        for key, value in to_plain(search).items():
            is_basic = key in ("beam_size", "temperature")
            is_basic |= key == "length_penalty" and search.beam_size > 1
            if is_basic or (value != _DEFAULTS[key] and key not in idle):
                used[f"{section}.{key}"] = value
        if family_of(config.model).uses_seed(search):
            used["decode.seed"] = config.decode.seed
    return used


def check_settings(config: Config) -> None:
    """Stop at a setting that every task which it is meant for would ignore."""
    reasons: dict[str, list[str | None]] = {}
    for task in (resolve_task(name, config) for name in config.tasks):
        for section, search, idle in _searches(config, task):
            for key, value in to_plain(search).items():
                if value != _DEFAULTS[key]:
                    reasons.setdefault(f"{section}.{key}", []).append(idle.get(key))
    for key, found in reasons.items():
        if all(found):
            raise UserError(f"{key} would be ignored: {found[0]}. Remove it.")


def _searches(config: Config, task: Task) -> Iterator[tuple[str, SearchConfig, dict[str, str]]]:
    """The section, its search and its `unused` keys, for each target that is searched for."""
    decode = config.decode
    for part in task.targets:
        if family_of(config.model).can_omit(part):
            continue
        is_last = task.is_dialogue or part is task.parts[-1]
        section = "audio" if part.modality == "audio" else "text"
        section = f"tasks.{task.name}" if is_last and task.name in decode.tasks else section
        search = decode.search(task.name, part.modality, is_last)
        yield f"decode.{section}", search, unused(config, task, part.modality)
