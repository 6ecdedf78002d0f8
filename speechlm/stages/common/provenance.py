"""How a score came about, told so that it can be shared: paths become placeholders."""

import json
import os
import platform
import re
import shlex
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from speechlm.config import Config, load_config, to_plain
from speechlm.config.schema import dotted, flattened, leaves
from speechlm.config.yaml_files import parse_yaml_value
from speechlm.errors import UserError
from speechlm.formats.audio.locations import is_url
from speechlm.scoring.privacy import Redactor
from speechlm.stages import RECIPES
from speechlm.stages.common.run import Run
from speechlm.stages.s1_prepare.sources import own_source, sources_of

_PACKAGES = "speechlm", "torch", "deepspeed", "transformers", "sentencepiece", "numpy"
_MAY_BE_RELATIVE = "train.init_from", "score.judge", "score.speaker_model"
_PATH = re.compile(r"(?:^|(?<=[=:,]))(?:/|~|\.\.?/).*")


def recipe_name(run: Run) -> str | None:
    """Of the recipe that this one is, or was copied from. The user's own has no public name."""
    if run.recipe and run.recipe.parent == RECIPES:
        return None if run.recipe.name == "TEMPLATE" else run.recipe.name
    return os.environ.get("SPEECHLM_RECIPE") or None


def title(run: Run) -> str:
    decoding = run.decode_tag and run.results.name
    return "/".join(filter(None, [recipe_name(run), run.experiment.name, decoding]))


def redactor(run: Run) -> Redactor:
    folders = {"WORKDIR": run.workdir, "CORPUS": own_source(run).corpus, "RECIPE": run.recipe}
    return Redactor({name: folder for name, folder in folders.items() if folder})


def _is_local(run: Run, key: str, value: Any) -> bool:
    if not isinstance(value, str) or not value:
        return False
    is_there = key in _MAY_BE_RELATIVE and (os.path.exists(value) or (run.workdir / value).exists())
    return is_there or is_url(value) or value.startswith(("/", "~", "./", "../"))


def shown_config(run: Run, without: Iterable[str] = ()) -> str:
    redact, idle = redactor(run), _idle_keys(run.config).union(without)

    def shown(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            keys = {name: f"{key}.{name}".lstrip(".") for name in value}
            return {n: shown(value[n], k) for n, k in keys.items() if k not in idle}
        if not _is_local(run, key, value):
            return value
        return redact(os.path.join("/", value.partition("?")[0]))  # A URL may be signed.

    return yaml.safe_dump(shown(to_plain(run.config), ""), sort_keys=False, allow_unicode=True)


def _idle_keys(config: Config) -> set[str]:
    """Settings that change no score, such as the ZeRO stage; and consent, which never travels."""
    free = flattened(to_plain(config)).keys() - flattened(config.identity()).keys()
    how = {key for key in free if key.startswith(("train.", "model.", "tokenizers."))}
    return how | {"decode.batch_size", "data.workdir", "data.allow_commands", "written"}


def _assignments(overrides: Iterable[str]) -> Iterator[tuple[str, Any]]:
    for key, _, text in (override.partition("=") for override in overrides):
        pairs = leaves(parse_yaml_value(text), (key.strip(),))
        # A new `type` clears the settings beside it.
        for path, value in sorted(pairs, key=lambda pair: pair[0][-1] != "type"):
            yield dotted(path), value


def _override(key: str, value: Any) -> str:
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w/.-]+", value)
    if is_plain and parse_yaml_value(value) == value:
        return f"{key}={value}"
    return f"{key}={json.dumps(value, ensure_ascii=False)}"


def lasting_overrides(run: Run) -> list[str]:
    """One for each key that was typed, but not those for this run's training alone, or consent."""
    idle = _idle_keys(run.config) - {"decode.batch_size"}
    return [_override(*pair) for pair in _assignments(run.overrides) if pair[0] not in idle]


def _settings(run: Run) -> list[tuple[str, Any]]:
    """What a fresh work folder must be told, beside the config file, to get these settings.

    That is more than was typed where the experiment keeps an earlier default or test set.
    """
    idle, wanted = _idle_keys(run.config), flattened(to_plain(run.config))
    settings = [(key, value) for key, value in _assignments(run.overrides) if key not in idle]
    told: set[str] = set()
    while run.config_path:  # Again, since defaults follow from other settings.
        overrides = [_override(*pair) for pair in [*settings, ("data.workdir", str(run.workdir))]]
        try:
            got = flattened(to_plain(load_config(run.config_path, overrides)))
        except UserError:
            break  # What it started from is gone, which a finished experiment does not mind.
        unlike = [key for key in wanted if key not in idle | told and got.get(key) != wanted[key]]
        if not unlike:
            break
        settings += [(key, wanted[key]) for key in unlike]
        told.update(unlike)
    return settings


class Command:
    """One that makes the scores again from the corpus, in any work folder and on any hardware."""

    def __init__(self, run: Run) -> None:
        self.placeholders: dict[str, str] = {}
        """What each shell variable of the command stands for."""
        self._run = run
        self.text = " ".join([self._script(), *self._data(), *self._experiment()])

    def _variable(self, name: str, meaning: str) -> str:
        self.placeholders[name] = meaning
        return f'"${name}"'

    def _script(self) -> str:
        recipe = self._run.recipe
        if recipe and recipe.parent == RECIPES:
            return shlex.quote(f"egs/{recipe.name}/run.sh")
        origin = recipe_name(self._run)
        meaning = "the recipe's folder" + (f", from `speechlm init {origin}`" if origin else "")
        return self._variable("RECIPE", meaning) + "/run.sh"

    def _data(self) -> Iterator[str]:
        sources = sources_of(self._run)
        stamp = any(source.stamp for source in sources)
        meaning = "a work folder" if stamp else "a work folder that holds data/"
        yield f"--workdir {self._variable('WORKDIR', meaning)}"
        if not stamp:
            yield "--stage 2"
        if any(source.corpus for source in sources if source.takes_corpus_option):
            yield f"--corpus {self._variable('CORPUS', 'the corpus')}"
        words = [word for one in sources if not one.name for word in shlex.split(one.options)]
        words = [word for word in words if word != "--allow-commands"]
        shown = ["PATH" if "/" in w and os.path.exists(w) else _PATH.sub("PATH", w) for w in words]
        if shown != words:
            meaning = f"`{shlex.join(shown)}`, with your own paths"
            yield f"--local_data_opts {self._variable('DATA_OPTIONS', meaning)}"
        elif words:
            yield f"--local_data_opts {shlex.quote(shlex.join(words))}"

    def _experiment(self) -> Iterator[str]:
        run, path = self._run, self._run.config_path
        name = Path(os.path.relpath(path.resolve(), run.recipe)) if path and run.recipe else Path()
        if name.parts[:1] == ("conf",):
            if name != Path("conf/default.yaml"):
                yield f"--config {shlex.quote(str(name))}"
        else:
            name = Path()
            yield f"--config {self._variable('CONFIG', 'the config file')}"
        if name.stem != run.experiment.name:
            yield f"--tag {shlex.quote(run.experiment.name)}"
        if run.decode_tag:
            yield f"--decode_tag {shlex.quote(run.decode_tag)}"
        resolved = flattened(to_plain(run.config))
        for key, value in _settings(run):
            if _is_local(run, key, value) or _is_local(run, key, resolved.get(key)):
                variable = self._variable(re.sub(r"\W", "_", key).upper(), f"the path for {key}")
                yield f"--set {shlex.quote(key)}={variable}"
            else:
                yield f"--set {shlex.quote(_override(key, value))}"


def software() -> dict[str, str]:
    versions = [f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in _PACKAGES)]
    return {"commit": commit(RECIPES.parent), "versions": ", ".join(versions)}


def commit(root: Path) -> str:
    """Only of speechlm's own checkout: an installed copy may lie inside any repository."""
    command = ["git", "--git-dir=.git", "describe", "--always", "--dirty", "--abbrev=12"]
    if (root / "egs" / "TEMPLATE").is_dir():
        with suppress(OSError, subprocess.CalledProcessError):
            return subprocess.check_output(
                command, cwd=root, text=True, stderr=subprocess.DEVNULL
            ).strip()
    return "unknown: not run from a git checkout"
