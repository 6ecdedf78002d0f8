"""The exported model/ folder: all that inference needs, with no pickle and no outside path."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from speechlm.config import Config, from_plain, to_plain
from speechlm.errors import UserError
from speechlm.formats.model_archive import unpacked
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.storage import read_json, read_versioned, write_json
from speechlm.tokenizers import store

FORMAT_VERSION = 2
HEADER = "config.json"
WEIGHTS = "model.safetensors"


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
            from_plain(Config, header["config"], stored=True),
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
            ignore = shutil.ignore_patterns("samples")
            shutil.copytree(source, self.tokenizer_dir(name), ignore=ignore)
            header = read_json(path := self.tokenizer_dir(name) / store.HEADER)
            _forget_folder(header["config"], "model")
            write_json(path, header)

    def write_header(self) -> None:
        portable = replace(
            self.config,
            data=replace(self.config.data, workdir=None),
            train=replace(self.config.train, init_from=None, deepspeed_config=None),
        )
        config = to_plain(portable)
        _forget_folder(config["model"], "pretrained")
        for tokenizer in config["tokenizers"].values():
            _forget_folder(tokenizer, "model")
        header = {
            "format_version": FORMAT_VERSION,
            "config": config,
            "vocabulary": self.vocabulary.to_plain(),
            "length_ratios": self.length_ratios,
            "tokenizer_digests": self.tokenizer_digests,
            "steps": self.steps,
            "architectures": self.architectures,
        }
        if self.config.model.family == "whisper":
            header = self.architectures["backbone"] | header  # It is transformers' config too.
        write_json(self.directory / HEADER, header)

    def write_whisper_files(self) -> None:
        """The rest of what transformers' processor and `generate` look for."""
        for copy in (
            *self.tokenizer_dir("text").glob("*/*"),
            *self.tokenizer_dir("audio").glob("*/pre*"),
        ):
            shutil.copy(copy, self.directory)
        write_json(self.directory / "generation_config.json", self.architectures["generation"])


def _forget_folder(section: dict[str, Any], key: str) -> None:
    """In an export, a pretrained model's folder is known by its name alone."""
    if Path(section.get(key) or "").is_absolute():
        section[key] = Path(section[key]).name


def is_foreign(name: str) -> bool:
    """Whether it names a model on the hub, or a folder that transformers saved."""
    if (header := Path(name, HEADER)).is_file():
        text = header.read_bytes()
        return b'"model_type"' in text and b'"format_version"' not in text
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).parent.exists()
