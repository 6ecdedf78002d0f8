"""The model that a command line names, with the settings that it changes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from speechlm.config import Config, DecodeConfig, from_plain, to_plain
from speechlm.config.merging import merge, with_override
from speechlm.config.schema import flattened, section
from speechlm.config.yaml_files import parse_yaml_value
from speechlm.errors import UserError, suggest
from speechlm.generate.settings import check_settings
from speechlm.languages import known_code
from speechlm.models.decoder import Decoder
from speechlm.models.folder import WEIGHTS, is_foreign
from speechlm.models.opening import open_model
from speechlm.sequence.task import Task, resolve_task
from speechlm.stages.common.model_digests import model_files
from speechlm.stages.s7_decode import export_key
from speechlm.storage import digest, file_digest

_ADJUSTABLE = re.compile(r"(decode|score)\..+|tasks\.[^.]+\.(metrics|prompt_share)")


@dataclass
class NamedModel:
    name: str
    decoder: Decoder
    config: Config
    overrides: tuple[str, ...]
    language: str | None
    """In which all is decoded, whatever the data says."""

    @classmethod
    def open(
        cls,
        name: str,
        overrides: Sequence[str] = (),
        language: str | None = None,
        beam_size: int | None = None,
    ) -> "NamedModel":
        """An export, its archive or a published model. `overrides` are KEY=VALUE."""
        if precision := section(_changes(overrides), "decode").get("precision"):
            from_plain(DecodeConfig, {"precision": precision}, ("decode",))
        decoder = open_model(name, precision=precision)
        own = decoder.folder.config
        if beam_size is not None:
            tasks = (one for one in own.decode.tasks if not resolve_task(one, own).speaks)
            searches = "text", *(f"tasks.{one}" for one in tasks)
            overrides = [*overrides, *(f"decode.{one}.beam_size={beam_size}" for one in searches)]
        for task in section(_changes(overrides), "tasks"):
            _check_task(name, own, task)
        plain = to_plain(own)
        for override in overrides:
            plain = with_override(plain, override, {})
        config = from_plain(Config, plain)
        check_settings(config)
        if language is not None:
            if not decoder.languages:
                raise UserError("only a Whisper model takes a language; leave it out.")
            language = known_code(language, decoder.languages)
        return cls(name, decoder, config, tuple(overrides), language)

    @property
    def is_on_hub(self) -> bool:
        return not Path(self.name).exists()

    @property
    def label(self) -> str:
        """Its name without a path: for exp/<tag>/model, the tag."""
        if self.is_on_hub:
            return self.name
        path = Path(self.name).resolve()
        return path.parent.name if path.name == "model" else path.name

    @cached_property
    def digest(self) -> str:
        """A model on the hub is known by its name alone."""
        folder = self.decoder.folder.directory
        if self.is_on_hub:
            return digest(self.name)
        if is_foreign(self.name):
            return digest(list(map(file_digest, model_files(folder))))
        return digest(export_key(folder, file_digest(folder / WEIGHTS)))

    def task(self, name: str) -> Task:
        _check_task(self.name, self.config, name)
        return resolve_task(name, self.config)


def _check_task(model: str, config: Config, name: str) -> None:
    if name not in config.tasks:
        raise UserError(f"{model} has no task {name!r}. {suggest(name, config.tasks)}")


def _changes(overrides: Sequence[str]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"{override!r} is not KEY=VALUE, such as decode.text.beam_size=4.")
        path = reversed(key.strip().split("."))
        change = reduce(lambda value, name: {name: value}, path, parse_yaml_value(text))
        if not all(map(_ADJUSTABLE.fullmatch, flattened(change))):
            raise UserError(
                f"--set {override}: the model is trained already. What can still be set is "
                "decode.*, score.*, tasks.NAME.metrics and tasks.NAME.prompt_share."
            )
        changes = merge(changes, change)
    return changes
