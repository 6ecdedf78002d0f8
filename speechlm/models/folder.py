"""The exported model/ folder: all that inference needs, with no pickle and no outside path."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from speechlm.config import Config, DataConfig, TrainConfig, to_plain
from speechlm.config.loading import stored_config
from speechlm.errors import UserError
from speechlm.models.archive import unpacked
from speechlm.registry import FAMILIES, TOKENIZERS, Registered
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.storage import read_json, read_versioned, write_json
from speechlm.tokenizers.base import HEADER as TOKENIZER_HEADER

FORMAT_VERSION = 8
HEADER = "config.json"
WEIGHTS = "model.safetensors"

# These tell of the maker, not of the model. An export has their defaults.
_PRIVATE = {
    "data": ("workdir", "allow_commands"),
    "train": (
        "init_from",
        "deepspeed_config",
        "wandb_mode",
        "wandb_project",
        "wandb_name",
        "wandb_tags",
    ),
}
_LOAD_PLUGIN = "If you trust its code, give it with --plugin; in Python, import it first."
_NAMES_A_PLACE = re.compile("(path|file|dir|model|pretrained|judge)$")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class ModelFolder:
    directory: Path
    config: Config
    vocabulary: Vocabulary
    length_ratios: dict[str, dict[str, float]]
    """By task, `ExampleSet.length_ratios` of its training data."""
    tokenizer_digests: dict[str, str]
    steps: list[int]
    """The checkpoints that were averaged."""
    architectures: dict[str, Any] = field(default_factory=dict)
    """`Network.architectures`."""
    clip_seconds: dict[str, list[float]] = field(default_factory=dict)
    """By task that listens: the median and the longest clip of its training data."""

    @classmethod
    def open(cls, directory: Path) -> "ModelFolder":
        """`directory` may also be the experiment that holds the folder, or its archive."""
        directory = unpacked(directory)
        if (directory / "model" / HEADER).is_file():
            directory = directory / "model"
        for name in (HEADER, WEIGHTS):
            if not (directory / name).is_file():
                raise UserError(
                    f"{directory} is no exported model: it lacks {name}. "
                    "Stage 6 of a recipe writes one to exp/<tag>/model."
                )
        header = read_versioned(directory / HEADER, FORMAT_VERSION)
        return cls(
            directory,
            stored_config(header["config"], directory, _LOAD_PLUGIN),
            Vocabulary.from_plain(header["vocabulary"]),
            header["length_ratios"],
            header["tokenizer_digests"],
            header["steps"],
            header["parts"] if header["format_version"] > 7 else header.get("architectures", {}),
            header.get("clip_seconds", {}),
        )

    def tokenizer_dir(self, name: str) -> Path:
        return self.directory / "tokenizers" / name

    def copy_tokenizers(self, sources: Mapping[str, Path]) -> None:
        for name, source in sources.items():
            copy = self.tokenizer_dir(name)
            shutil.copytree(source, copy, ignore=shutil.ignore_patterns("samples", "stamp.json"))
            for path in [copy / TOKENIZER_HEADER, *copy.rglob("*config.json")]:
                if (plain := read_json(path)) != (portable := without_places(plain)):
                    write_json(path, portable)

    @property
    def is_for_transformers(self) -> bool:
        """Whether its family has made it a folder that transformers loads as it is."""
        return "model_type" in read_json(self.directory / HEADER)

    def add_transformers_config(self) -> None:
        """One header then serves both."""
        header = read_json(self.directory / HEADER)
        write_json(self.directory / HEADER, header["parts"]["backbone"] | header)

    def copy_for_transformers(self, target: Path) -> None:
        """Such a folder, without what only speechlm reads."""
        for path in self.directory.iterdir():
            if path.is_file():
                shutil.copyfile(path, target / path.name)
        write_json(target / HEADER, self.architectures["backbone"])

    def write_header(self) -> None:
        config = to_plain(self.config)
        for section, kind in (("data", DataConfig), ("train", TrainConfig)):
            config[section] |= {key: to_plain(getattr(kind, key)) for key in _PRIVATE[section]}
        config.pop("written", None)
        config["data"].pop("corpora", None)  # They tell where the maker's files lie.
        needed = (one.plugin for one in plugin_classes(self.config).values())
        config["plugins"] = sorted({path.name for path in needed if path})
        header: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "config": without_places(config),
            "vocabulary": self.vocabulary.to_plain(),
            "length_ratios": self.length_ratios,
            "clip_seconds": self.clip_seconds,
            "tokenizer_digests": self.tokenizer_digests,
            "steps": self.steps,
            # Not `architectures`, under which transformers expects a list of classes.
            "parts": without_places(self.architectures),
        }
        if backbone := header["parts"].get("backbone"):
            # One that was loaded from an export has that export's header among its settings.
            for key in header:
                backbone.pop(key, None)
            if isinstance(backbone.get("architectures"), dict):  # `parts`, before version 8.
                del backbone["architectures"]
        write_json(self.directory / HEADER, header)


def plugin_classes(config: Config) -> dict[str, type[Registered]]:
    """The family and the tokenizers that are not speechlm's own, by kind and name."""
    classes = [TOKENIZERS[tokenizer.type] for tokenizer in config.tokenizers.values()]
    classes.append(FAMILIES[config.model.family])
    return {f"{one.registry.kind} {one.name}": one for one in classes if one.plugin}


def without_places(value: Any, key: str = "") -> Any:
    """In an export, a file or a model's folder is known by its name alone."""
    if isinstance(value, dict):
        return {name: without_places(item, str(name)) for name, item in value.items()}
    if isinstance(value, str) and _NAMES_A_PLACE.search(key) and not _HUB_NAME.fullmatch(value):
        return Path(value).name
    return value


def check_named(name: str) -> None:
    """For a command, so that a wrong path fails before torch is loaded."""
    if not is_foreign(name):
        ModelFolder.open(Path(name))


def is_foreign(name: str) -> bool:
    """Whether it names a model on the hub, or a folder that transformers saved."""
    if (header := Path(name, HEADER)).is_file():
        text = header.read_bytes()
        return b'"model_type"' in text and b'"format_version"' not in text
    return bool(_HUB_NAME.fullmatch(name)) and not Path(name).parent.exists()
