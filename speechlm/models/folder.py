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
from speechlm.languages import whisper_code
from speechlm.models.archive import unpacked
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.storage import read_json, read_versioned, write_json
from speechlm.tokenizers import store

FORMAT_VERSION = 3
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
            header.get("architectures", {}),
        )

    def tokenizer_dir(self, name: str) -> Path:
        return self.directory / "tokenizers" / name

    def copy_tokenizers(self, sources: Mapping[str, Path]) -> None:
        for name, source in sources.items():
            copy = self.tokenizer_dir(name)
            shutil.copytree(source, copy, ignore=shutil.ignore_patterns("samples", "stamp.json"))
            for path in [copy / store.HEADER, *copy.rglob("*config.json")]:
                if (plain := read_json(path)) != (portable := _without_places(plain)):
                    write_json(path, portable)

    def write_header(self) -> None:
        config = to_plain(self.config)
        for section, kind in (("data", DataConfig), ("train", TrainConfig)):
            config[section] |= {key: to_plain(getattr(kind, key)) for key in _PRIVATE[section]}
        config.pop("written", None)
        config["plugins"] = [Path(name).name for name in self.config.plugins]
        header: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "config": _without_places(config),
            "vocabulary": self.vocabulary.to_plain(),
            "length_ratios": self.length_ratios,
            "tokenizer_digests": self.tokenizer_digests,
            "steps": self.steps,
            "architectures": _without_places(self.architectures),
        }
        if self.config.model.family == "whisper":
            header = header["architectures"]["backbone"] | header  # It is transformers' config too.
        write_json(self.directory / HEADER, header)

    def write_whisper_files(self) -> None:
        """The rest of what transformers' processor and `generate` look for."""
        for copy in (
            *self.tokenizer_dir("text").glob("*/*"),
            *self.tokenizer_dir("audio").glob("*/pre*"),
        ):
            shutil.copy(copy, self.directory)
        generation, whisper = dict(self.architectures["generation"]), self.config.model.whisper
        if "@en" in self.vocabulary.spaces["text"].specials:  # One for English alone refuses both.
            translates = set(self.config.tasks) <= set(whisper.translate_tasks)
            generation["task"] = "translate" if translates else "transcribe"
            generation["forced_decoder_ids"] = None
            if whisper.language or any(self.steps):  # Untrained, it keeps its source's.
                generation["language"] = whisper.language and whisper_code(whisper.language)
        write_json(self.directory / "generation_config.json", _without_places(generation))


def _without_places(value: Any, key: str = "") -> Any:
    """In an export, a file or a model's folder is known by its name alone."""
    if isinstance(value, dict):
        return {name: _without_places(item, str(name)) for name, item in value.items()}
    if isinstance(value, str) and _NAMES_A_PLACE.search(key) and not _HUB_NAME.fullmatch(value):
        return Path(value).name
    return value


def is_foreign(name: str) -> bool:
    """Whether it names a model on the hub, or a folder that transformers saved."""
    if (header := Path(name, HEADER)).is_file():
        text = header.read_bytes()
        return b'"model_type"' in text and b'"format_version"' not in text
    return bool(_HUB_NAME.fullmatch(name)) and not Path(name).parent.exists()
